"""Configs, data, errors and interruption in the Python package."""

import copy
import signal
import threading

import pytest
import torch
import transformers
from PIL import Image
from python_package import mlp, sqnr, torchsmash
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.usefixtures("seeded_without_gradients")


def is_unchanged(model, before):
    pairs = zip(model.parameters(), before.parameters(), strict=True)
    return all(type(a) is nn.Parameter and a.requires_grad and a.equal(b) for a, b in pairs)


def test_a_config_is_a_dictionary_that_checks_each_change():
    config = torchsmash.SmashConfig(["hadamard", "gptq:bits=4"])
    config["gptq"]["bits"] = 3
    assert (config["gptq_bits"], "gptq" in config, "rtn" in config) == (3, True, False)
    assert torchsmash.SmashConfig(config.to_dict()) == config
    with pytest.raises(ValueError, match="bits"):
        config["gptq.bits"] = 99
    with pytest.raises(KeyError):
        config["gptq.bots"]
    with pytest.raises(torchsmash.BadInputError, match="gptq"):
        torchsmash.SmashConfig("gptk")
    copy.copy(config)["gptq_bits"] = 8
    assert config["gptq.bits"] == 3
    config["gptq"].update(bits=torch.tensor(5))
    config["target_modules"]["exclude"] = ["head"]
    assert (config["gptq.bits"], config["target_modules"]["exclude"]) == (5, ("head",))


def test_layers_of_every_type_run_packed_without_data():
    class Everything(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(300, 64)
            self.block = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
            self.recurrent = nn.LSTM(64, 64, batch_first=True)
            self.convolution = nn.Conv1d(64, 96, 3)
            self.transposed = transformers.Conv1D(128, 96)

        def forward(self, ids):
            states = self.recurrent(self.block(self.words(ids)))[0]
            return self.transposed(self.convolution(states.mT).mT.contiguous())

    model, ids = Everything().eval(), torch.randint(300, (2, 9))
    expected = model(ids)
    smashed = torchsmash.smash(model, "rtn:bits=8,include=*")
    assert 30 < sqnr(model(ids), expected) < 60
    assert all(torchsmash.is_packed(one) == (one.dim() > 1) for one in model.parameters())
    assert smashed.report().dense_fallbacks == 0


FORMS = {
    "tensor": lambda x, y: x,
    "tuple": lambda x, y: (x, y),
    "dict": lambda x, y: {"input": x, "labels": y},
    "dataset": TensorDataset,
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), 8),
    "reused buffer": lambda x, y: map(torch.empty(8, 64).copy_, x.split(8)),
    "generator": lambda x, y: ({"input": part, "text": ["ignored"]} for part in x.split(8)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_calibrates_alike(form):
    x, y, model = torch.randn(96, 64), torch.randint(64, (96,)), mlp()
    reference = copy.deepcopy(model)
    torchsmash.smash(reference, torchsmash.SmashConfig("gptq:bits=8").add_data(list(x.split(8))))
    config = torchsmash.SmashConfig("gptq:bits=8").add_data(FORMS[form](x, y))
    assert torchsmash.preview(model, config).is_within_bound
    torchsmash.smash(model.train(), config)
    assert all(module.training for module in model.modules())
    assert model.eval()(x).equal(reference(x))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([], "no batches"),
        (["some text"], "add_tokenizer"),
        ([Image.new("RGB", (4, 4))], "add_processor"),
        ([(torch.ones(2, 64),) * 3], "pass dicts"),
        ([{"input": "text"}], "must be a tensor"),
        ((torch.ones(4, 64), torch.ones(3)), "number of samples"),
        ("absent.txt", "absent.txt"),
    ],
)
def test_bad_data_is_named(data, cause):
    with pytest.raises(torchsmash.BadInputError, match=cause):
        torchsmash.smash(mlp(), torchsmash.SmashConfig().add_data(data))


def test_a_causal_model_calibrates_on_text_and_generates(tiny_model, random_text):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model())
    ids = torch.randint(256, (1, 20))
    expected = model(ids).logits
    config = torchsmash.SmashConfig().add_data(random_text, context=128)
    config.add_tokenizer(transformers.PreTrainedTokenizerFast.from_pretrained(model.name_or_path))
    smashed = torchsmash.smash(model, config)
    assert "gptq" in smashed.smash_config and smashed.report().is_within_bound
    assert 15 < sqnr(model(ids).logits, expected) < 60
    assert smashed.generate(ids, min_new_tokens=4, max_new_tokens=4).shape == (1, 24)


def test_images_pass_through_the_processor_from_a_folder_or_a_list(tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64}
    settings = transformers.ViTConfig(image_size=16, patch_size=4, num_hidden_layers=1, **sizes)
    images = [Image.fromarray(torch.randint(256, (16, 16, 3)).byte().numpy()) for _ in range(12)]
    for i, image in enumerate(images):
        image.save(tmp_path / f"{i:02}.png")
    first = transformers.ViTForImageClassification(settings).eval()
    second, x = copy.deepcopy(first), torch.rand(1, 3, 16, 16)
    for model, data in ((first, images), (second, tmp_path)):
        config = torchsmash.SmashConfig("gptq").add_processor(
            lambda raw: {"pixel_values": raw / 255}
        )
        torchsmash.smash(model, config.add_data(data))
    assert first(x).logits.equal(second(x).logits)


def test_pruned_channels_reach_a_depthwise_layer_and_a_fresh_model(tmp_path):
    def build():
        layers = (
            nn.Conv2d(3, 32, 1),
            nn.Conv2d(32, 32, 3, groups=32),
            nn.ReLU(),
            nn.Conv2d(32, 4, 1),
        )
        return nn.Sequential(*layers).eval()

    model, fresh, x = build(), build(), torch.randn(32, 3, 8, 8)
    config = torchsmash.SmashConfig("structured:sparsity=0.5").add_data(x)
    with pytest.warns(UserWarning, match="beyond the bound"):
        torchsmash.smash(model, config).save(tmp_path / "file")
    torchsmash.load(fresh, tmp_path / "file")
    assert fresh[1].groups == model[1].groups < 32
    assert fresh(x).equal(model(x))


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_exception_in_any_call_passes_through_and_changes_nothing(error):
    model, config = mlp().train(), torchsmash.SmashConfig().add_data(torch.randn(32, 64))
    before, calls = copy.deepcopy(model), []

    def count(*_):
        calls.append(threading.get_ident())
        if len(calls) == failing:
            raise error

    model[1].register_forward_hook(count)
    failing = 0
    torchsmash.preview(model, config)
    assert len(set(calls)) > 1
    for failing in range(1, len(calls) + 1):  # noqa: B007
        calls.clear()
        with pytest.raises(error):
            torchsmash.smash(model, config)
        assert is_unchanged(model, before) and model[2].training


def test_ctrl_c_cancels():
    model = mlp()
    before = copy.deepcopy(model)
    config = torchsmash.SmashConfig().add_data(torch.randn(32, 64))

    def press(_stage, done, _total):
        if done > 0:
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        torchsmash.smash(model, config, progress=press)
    signal.signal(signal.SIGINT, handler)
    assert is_unchanged(model, before)


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match="not a str"):
        torchsmash.smash("gpt2")
    with pytest.raises(torchsmash.BadInputError, match="'weight' has no values"):
        torchsmash.smash(nn.Linear(4, 4, device="meta"))
    with pytest.raises(torchsmash.BudgetError):
        config = torchsmash.SmashConfig("mixed_precision:max_size=1kB")
        torchsmash.smash(mlp(), config.add_data(torch.randn(32, 64)))


def test_keywords_reach_forward_and_max_samples_holds():
    class Scaled(nn.Linear):
        def forward(self, x, **more):
            seen.update(more["scale"].flatten().tolist())
            return super().forward(x) * more["scale"]

    seen, data = set(), {"x": torch.randn(40, 64), "scale": torch.arange(1, 41.0)[:, None]}
    torchsmash.smash(Scaled(64, 64), torchsmash.SmashConfig().add_data(data, max_samples=20))
    assert seen == set(range(1, 21))


def test_a_causal_models_labels_score_alike_in_every_form(tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model())
    ids = torch.randint(256, (2, 12))
    shifted = nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
    expected = float(model(ids, labels=ids).loss.exp())
    for data in ({"input_ids": ids, "labels": ids}, (ids, ids), (ids, shifted)):
        results = torchsmash.EvaluationAgent(torchsmash.Task("perplexity", data)).evaluate(model)
        assert results["perplexity"].value == pytest.approx(expected, rel=1e-4)


def test_a_cache_that_calibration_writes_keeps_no_graph():
    model = mlp()
    model.cache = torch.zeros(())
    model[0].register_forward_hook(lambda _, __, y: y + 0 * model.cache.copy_(y.sum()))
    inputs = torch.randn(256, model[0].in_features)
    torchsmash.smash(model, torchsmash.SmashConfig().add_data(inputs))
    assert copy.deepcopy(model).cache.grad_fn is None
