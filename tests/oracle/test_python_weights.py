"""Packed parameters under Python's usual operations, and the files that hold them."""

import copy
import re
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from python_package import Classifier, mlp, torchsmash
from safetensors.torch import load_file, save_file
from torch import nn

pytestmark = pytest.mark.usefixtures("seeded_without_gradients")
X = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
SENTENCE = torch.tensor([[17, 4021, 333, 8, 1999]])


@pytest.fixture
def packed():
    return torchsmash.smash(mlp(), "rtn:bits=4").model


def test_a_weight_and_its_views_print_and_convert(packed):
    weight = packed[0].weight
    values = torchsmash.dense(weight)
    assert type(values) is torch.Tensor and isinstance(weight, nn.Parameter)
    for view in (
        lambda w: w,
        lambda w: w.data,
        lambda w: w.detach().cpu(),
        lambda w: w[3],
        lambda w: w[:2],
        lambda w: w.T,
        lambda w: w.flatten(),
    ):
        assert repr(view(values)) in repr(view(weight))
        assert view(weight).tolist() == view(weight).numpy().tolist() == view(values).tolist()
    with pytest.raises(RuntimeError, match="read-only"):
        weight.zero_()
    before = packed(X)
    with pytest.raises(torchsmash.BadInputError, match="read-only"):
        packed.load_state_dict(mlp().state_dict())
    assert packed(X).equal(before)


def test_copies_and_conversions_stay_packed(packed, tmp_path):
    torch.save(packed, tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 3 * 64 * 128
    for other in (
        copy.deepcopy(packed),
        torch.load(tmp_path / "model", weights_only=False),
        copy.deepcopy(packed).double().float(),
    ):
        assert torchsmash.is_packed(other[0].weight) and isinstance(other[0].weight, nn.Parameter)
        assert other(X).equal(packed(X))
        assert other.state_dict()["0.weight"].equal(torchsmash.dense(packed[0].weight))
    assert packed.bfloat16()(X.bfloat16()).dtype == torch.bfloat16


def test_unpacking_gives_trainable_parameters(packed):
    values = torchsmash.dense(packed[0].weight)
    torchsmash.unpack(packed)
    assert type(packed[0].weight) is nn.Parameter and packed[0].weight.requires_grad
    assert packed.state_dict()["0.weight"].data_ptr() == packed[0].weight.data_ptr()
    assert packed[0].weight.equal(values)


def test_save_pretrained_writes_the_values_and_keeps_ties(tiny_model, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("gpt2"))
    torchsmash.smash(model, "rtn:bits=8,include=*,activations=float")
    model.save_pretrained(tmp_path)
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(
        stock(SENTENCE % 256).logits, model(SENTENCE % 256).logits, rtol=0, atol=1e-4
    )


def test_what_floats_cannot_hold_is_refused_before_a_file_is_opened(tmp_path):
    model = mlp()
    torchsmash.smash(
        model, torchsmash.SmashConfig("static_activations").add_data(torch.randn(64, 64))
    )
    (tmp_path / "file").write_text("earlier")
    with pytest.raises(torchsmash.BadInputError, match="'0.weight' has input thresholds"):
        torch.save(model.state_dict(), tmp_path / "file")
    assert (tmp_path / "file").read_text() == "earlier"
    torch.save(model, tmp_path / "file")
    assert torch.load(tmp_path / "file", weights_only=False)(X).equal(model(X))


def test_compile_is_right_and_export_is_refused(packed):
    assert torch.compile(packed, backend="aot_eager")(X).equal(packed(X))
    with pytest.raises(Exception, match="SmashedModel.export"):
        torch.export.export(packed, (X,))


@pytest.mark.parametrize("algorithms", [["hadamard", "gptq"], ["static_activations"]])
def test_an_exported_program_gives_the_modules_outputs(algorithms, tmp_path):
    model = mlp()
    smashed = torchsmash.smash(
        model, torchsmash.SmashConfig(algorithms).add_data(torch.randn(64, 64))
    )
    smashed.export(tmp_path / "small.pt2", X[:1])
    program = torchsmash.load_program(tmp_path / "small.pt2")
    torch.testing.assert_close(program(X), model(X))
    assert torchsmash.inspect(program).bytes == torchsmash.inspect(model).bytes < 3 * 64 * 128


def scores_from(*command):
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    numbers = printed.partition("Scores:")[2].partition("[")[0]
    scale, _, values = numbers.rpartition("*")
    return torch.tensor([[float(scale or 1) * float(n) for n in re.findall(r"-?\d+\.\d+", values)]])


def test_files_pass_between_a_module_and_its_cpp_twin(bin_dir, tmp_path):
    model, file = Classifier(), tmp_path / "classifier.safetensors"
    torchsmash.smash(model, "rtn:bits=3").save(file)
    torch.testing.assert_close(
        scores_from(bin_dir / "load_module", file), model(SENTENCE), rtol=0, atol=6e-5
    )
    expected = scores_from(bin_dir / "compress_module", file)
    torchsmash.load(model := Classifier(), file)
    assert torchsmash.is_packed(model.hidden.weight)
    torch.testing.assert_close(model(SENTENCE), expected, rtol=0, atol=6e-5)


def test_a_language_model_passes_both_ways(tiny_model, cli, bin_dir, tmp_path):
    folder, ids, file = tiny_model(), SENTENCE % 256, tmp_path / "small.safetensors"

    def cpp_logits():
        subprocess.run(
            [bin_dir / "logits", file, tmp_path / "out", *map(str, ids[0].tolist())], check=True
        )
        return load_file(tmp_path / "out")["whole"][:1]

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = torchsmash.SmashConfig("rtn:activations=float")
    config.add_tokenizer(transformers.PreTrainedTokenizerFast.from_pretrained(folder))
    torchsmash.smash(model, config).save(file)
    torch.testing.assert_close(cpp_logits(), model(ids).logits, rtol=0, atol=1e-4)
    assert torchsmash.from_pretrained(file)(ids).logits.equal(model(ids).logits)

    cli.json("smash", folder, "-o", file, "-a", "rtn:bits=3,activations=float")
    torch.testing.assert_close(
        torchsmash.from_pretrained(file)(ids).logits, cpp_logits(), rtol=0, atol=1e-4
    )


def test_save_follows_later_changes_to_the_model(tmp_path):
    smashed = torchsmash.smash(mlp())
    smashed.model[3] = nn.Linear(128, 64)
    smashed.save(tmp_path / "file")
    torchsmash.load(fresh := mlp(), tmp_path / "file")
    assert fresh(X).equal(smashed(X))
    with pytest.raises(torchsmash.BadInputError, match="does not name its architecture"):
        torchsmash.from_pretrained(tmp_path / "file")


def test_a_file_has_the_latest_settings_and_the_tokenizer(tiny_model, tmp_path):
    folder, file = tiny_model(), tmp_path / "file"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    smashed = torchsmash.smash(model, torchsmash.SmashConfig().add_tokenizer(folder))
    smashed.generation_config = transformers.GenerationConfig(max_new_tokens=3)
    model.bfloat16()
    smashed.save(file)
    loaded = torchsmash.from_pretrained(file)
    assert (loaded.dtype, loaded.generation_config.max_new_tokens) == (torch.bfloat16, 3)
    assert (
        torchsmash.EvaluationAgent(torchsmash.Task("perplexity", ["a text", ""]))
        .evaluate(loaded)["perplexity"]
        .value
        > 1
    )
    torchsmash.save(loaded, file)
    assert torchsmash.from_pretrained(file)(SENTENCE % 256).logits.equal(
        loaded(SENTENCE % 256).logits
    )


def test_a_mapped_checkpoint_is_let_go(tmp_path):
    model = mlp().append(nn.BatchNorm1d(64))
    save_file(model.state_dict(), file := tmp_path / "mapped.safetensors")
    model.load_state_dict(load_file(file), assign=True)
    bias = model[0].bias.clone()
    assert str(file) in Path("/proc/self/maps").read_text()
    torchsmash.smash(model, "rtn")
    assert str(file) not in Path("/proc/self/maps").read_text()
    assert model[0].bias.equal(bias)
