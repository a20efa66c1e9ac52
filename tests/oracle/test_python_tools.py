"""The Python package's metrics, sparsifiers, command and manual."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from python_package import PACKAGES, mlp, torchsmash
from snippets import ROOT, blocks
from torch.ao.pruning._experimental.data_sparsifier import DataNormSparsifier
from torchsmash_tools.versions import check_torch


def run_python(*arguments, **options):
    environment = os.environ | {"PYTHONPATH": str(PACKAGES)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, **options)


def test_metrics_in_python_agree_with_direct_sums(seeded_without_gradients):
    class Hits(torchsmash.StatefulMetric):
        def reset(self):
            self.hits = 0

        def update(self, scores, labels):
            self.hits += int(scores.argmax(1).eq(labels).sum())

        def compute(self):
            return self.hits

    class Change(torchsmash.MeanMetric):
        call_type = "pairwise_y_gt"

        def score(self, original, changed):
            return (original - changed).abs().sum(1)

    class Layers(torchsmash.BaseMetric):
        def compute(self, model, data):
            return len(model)

    model, x = mlp(), torch.randn(50, 64)
    before = model(x)
    task = torchsmash.Task(["accuracy", Hits(), Change(), Layers()], (x, before.argmax(1)))
    agent = torchsmash.EvaluationAgent(task)
    assert "Change" not in agent.evaluate(model)
    results = agent.evaluate(torchsmash.smash(model, "rtn:bits=3"))
    hits = int(model(x).argmax(1).eq(before.argmax(1)).sum())
    assert 0 < results["Hits"].value == hits < 50
    assert results["accuracy"].value == pytest.approx(hits / 50)
    assert results["Change"].value == pytest.approx(float((before - model(x)).abs().sum(1).mean()))
    assert results["Layers"].value == 4


def test_the_sparsifier_agrees_with_pytorchs(seeded_without_gradients, tmp_path):
    data, settings = (
        torch.randn(16, 32),
        {"sparsity_level": 0.75, "sparse_block_shape": (2, 4), "zeros_per_block": 5, "norm": "L2"},
    )
    ours, theirs = (
        torchsmash.DataNormSparsifier([("a", data)], **settings),
        DataNormSparsifier([("a", data.clone())], **settings),
    )
    ours.step()
    theirs.step()
    assert ours.get_mask("a").equal(theirs.get_mask("a").bool())
    ours.state_dict().save(tmp_path / "state")
    other = torchsmash.DataNormSparsifier()
    other.load_state_dict(torchsmash.SparsifierState.load(tmp_path / "state"))
    assert other.get_mask("a").equal(ours.get_mask("a"))


def test_a_module_trains_under_a_scheduled_sparsifier_of_its_own():
    class Rows(torchsmash.BaseDataSparsifier):
        def update_mask(self, name, data, rows, **config):
            self.get_mask(name)[: int(rows)] = False

    model, sparsifier = mlp(), Rows(rows=4)
    assert sparsifier.add_module(model, exclude="3") == ["0.weight"]
    scheduler = torchsmash.LambdaDataScheduler(sparsifier, lambda epoch: epoch, "rows")
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        scheduler.step()
        sparsifier.step()
        model(torch.randn(64, 64)).square().sum().backward()
        optimizer.step()
    assert repr(model[0].weight) and model.state_dict()["0.weight"].ne(0).any(1).sum() == 116
    sparsifier.squash_mask()
    assert type(model[0].weight) is torch.nn.Parameter
    assert model[0].weight.ne(0).any(1).tolist() == [False] * 12 + [True] * 116


def test_another_pytorch_is_refused_in_one_line():
    with pytest.raises(
        ImportError, match=r"^[^\n]*built for PyTorch [^\n]*, but 2\.0\.1\+cpu is[^\n]*$"
    ):
        check_torch("2.0.1+cpu")


def test_the_command_takes_any_model_and_the_cpp_program_points_to_it(cli, tmp_path):
    folder, text, output = tmp_path / "tagger", tmp_path / "text.txt", tmp_path / "small.pt2"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64}
    settings = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    transformers.BertForTokenClassification(settings).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(
        folder
    )
    text.write_text("".join(" ".join(words[5 + i % 7 :]) + "\n" for i in range(20)))
    assert "Python package" in cli.error("smash", folder, "-o", output)
    assert "Python package" in cli.error("smash", folder, "-o", tmp_path / "small.safetensors")

    def command(*arguments):
        return run_python("-m", "torchsmash_tools.launcher", *arguments, "--context", 16, "--json")

    smashing = command("smash", folder, "-o", output, "--data", text)
    assert json.loads(smashing.stdout)["model"] == str(folder), smashing.stderr
    scoring = command("eval", folder, output, "--data", text, "--metrics", "sqnr")
    assert 20 < json.loads(scoring.stdout)["models"][1]["metrics"]["sqnr"]["value"] < 80
    failing = command("eval", folder, "--data", tmp_path / "absent.txt")
    assert failing.returncode == 2 and "absent.txt" in failing.stderr.splitlines()[-1]


def test_the_manuals_snippets_run(hub_folder, tmp_path):
    hub_folder("google/flan-t5-small")
    page = ROOT / "docs" / "python.md"
    (tmp_path / "text.txt").write_text("".join(page.read_text().splitlines(True)[:60]))
    result = run_python("-c", "".join(blocks(page, "python")), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Das Haus ist klein" in result.stdout
