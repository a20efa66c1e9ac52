"""`eval` scores each kind of output as what it is, and a ruined copy shows as ruined."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

pytestmark = pytest.mark.usefixtures("seeded_without_gradients")


class Unit(nn.Module):
    def forward(self, x):
        return nn.functional.normalize(x)


def linear(width):
    return nn.Linear(16, width, bias=False)


def segmenter():
    return nn.Conv2d(3, 5, 1, bias=False)


@pytest.fixture
def pair(tmp_path):
    def write(make, x, label_of=None):
        """Returns the words that compare two unrelated models, and their outputs."""
        nets = make().eval(), make().eval()
        for name, net in zip("ab", nets, strict=True):
            torch.jit.script(net).save(tmp_path / name)
        labels = {"label": label_of(nets[0](x)).contiguous()} if label_of else {}
        save_file({"input": x} | labels, tmp_path / "data")
        words = ["eval", tmp_path / "a", tmp_path / "b", "--data", tmp_path / "data"]
        return words, [net(x) for net in nets]

    return write


def values(result):
    return {name: metric["value"] for name, metric in result["models"][1]["metrics"].items()}


def divergence(first, second, axis):
    logs = first.log_softmax(axis)
    return (logs.exp() * (logs - second.log_softmax(axis))).sum(axis).mean().item()


CLASSES = {"accuracy", "kl_divergence", "top1_agreement"}
KINDS = {
    "classifier": (lambda: linear(10), (16,), lambda y: y.argmax(1), CLASSES),
    "regressor": (lambda: linear(1), (16,), lambda y: y[:, 0], {"mse"}),
    "reranker": (lambda: linear(1), (16,), lambda y: y[:, 0].gt(0).long(), set()),
    "embedder": (lambda: nn.Sequential(linear(384), Unit()), (16,), None, set()),
    "segmenter": (segmenter, (3, 8, 8), lambda y: y.argmax(1), CLASSES),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_default_metrics_show_a_ruined_copy(cli, pair, kind):
    make, shape, label_of, more = KINDS[kind]
    words, (first, second) = pair(make, torch.randn(16, *shape), label_of)
    scores = values(cli.json(*words))
    assert set(scores) == {"sqnr", "cosine_similarity", "latency", "disk_memory"} | more
    expected = 20 * (first.norm() / (first - second).norm()).log10().item()
    assert scores["sqnr"] == pytest.approx(expected, abs=1e-3) and expected < 3
    if "kl_divergence" in more:
        assert scores["kl_divergence"] == pytest.approx(divergence(first, second, 1), rel=1e-3)


def test_an_ambiguous_class_axis_is_refused_until_it_is_named(cli, pair):
    words, outputs = pair(segmenter, torch.randn(4, 3, 5, 5), lambda y: y.argmax(1))
    words += ["--metrics", "kl_divergence"]
    assert "--class-axis" in cli.error(*words)
    scores = values(cli.json(*words, "--class-axis", 1))
    assert scores["kl_divergence"] == pytest.approx(divergence(*outputs, 1), rel=1e-3)


def test_unit_vectors_are_no_logits_for_eval_or_for_a_budget(cli, pair):
    words, _ = pair(KINDS["embedder"][0], torch.randn(16, 16))
    assert "unit vectors" in cli.error(*words, "--metrics", "kl_divergence")
    smash = ["smash", words[1], "--dry-run", *words[3:]]
    assert "unit vectors" in cli.error(*smash, "--max-drop", "kl_divergence=0.01")
    assert cli.json(*smash, "--max-size", "20kB")["search"]["distance"] == "error"


@pytest.mark.parametrize(("void", "more"), [(255, []), (0, ["--ignore-label", 0])])
def test_void_pixels_are_not_scored(cli, pair, void, more):
    def label_of(y):
        return y.argmax(1).masked_fill(y.argmax(1).eq(0), void)

    words, (first, second) = pair(segmenter, torch.randn(4, 3, 8, 8), label_of)
    hits = first.argmax(1).eq(second.argmax(1))[first.argmax(1).ne(0)]
    scores = values(cli.json(*words, "--metrics", "accuracy", *more))
    assert scores["accuracy"] == pytest.approx(hits.double().mean().item())


def test_positions_without_a_label_are_padding(cli, pair):
    def label_of(y):
        return y.argmax(2).masked_fill(torch.arange(12).ge(5), -100)

    words, (first, second) = pair(lambda: linear(7), torch.randn(4, 12, 16), label_of)
    scores = values(cli.json(*words, "--metrics", "kl_divergence", "--batch-size", 2))
    expected = divergence(first[:, :5], second[:, :5], 2)
    assert scores["kl_divergence"] == pytest.approx(expected, rel=1e-3)
