"""`eval` on TorchScript models that return several tensors."""

import json

import pytest
import torch
from model_files import EXACT, capture
from safetensors.torch import save_file
from torch import nn

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(deprecated|nested|Tracer|not supported in)"),
    pytest.mark.usefixtures("seeded_without_gradients"),
]


class ThreeOutputs(nn.Module):
    def __init__(self, noise: float = 0.0):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)
        self.noise = noise

    def forward(self, x):
        hidden = self.first(x) + self.noise * torch.rand_like(x)
        return hidden, [self.second(hidden), hidden.argmax(1)]


def test_eval_gives_the_error_of_each_output(cli, tmp_path):
    model, x = ThreeOutputs(), torch.randn(1, 64)
    capture(model, "scripted").save(tmp_path / "in.pt")
    cli.json("smash", tmp_path / "in.pt", "-o", tmp_path / "out.pt", "-a", EXACT)
    save_file({"input": x}, tmp_path / "data")
    result = cli.run(
        "eval", tmp_path / "in.pt", tmp_path / "out.pt", "--data", tmp_path / "data", "--json"
    )
    assert "warning" not in result.stderr
    metrics = json.loads(result.stdout)["models"][1]["metrics"]
    assert [name for name in metrics if name.startswith("sqnr")] == ["sqnr", "sqnr[1.0]"]
    exact, changed = model(x)[1][0], torch.jit.load(tmp_path / "out.pt")(x)[1][0]
    decibels = 20 * (exact.norm() / (exact - changed).norm()).log10().item()
    assert metrics["sqnr[1.0]"]["value"] == pytest.approx(decibels, abs=0.01)


def test_eval_notices_a_random_reference(cli, tmp_path):
    capture(ThreeOutputs(noise=0.1), "scripted").save(tmp_path / "in.pt")
    save_file({"input": torch.randn(1, 64)}, tmp_path / "data")
    files = [tmp_path / "in.pt"] * 2
    result = cli.run("eval", *files, "--data", tmp_path / "data", "--metrics", "sqnr")
    assert "two results for the same input" in result.stderr and "trace it again" in result.stderr
