"""Budgets, through the program."""

import json

import pytest
import torch
from model_files import capture
from safetensors.torch import save_file
from torch import nn


@pytest.mark.parametrize(
    ("flavor", "form"), [("portable", "scripted"), ("runtime", "frozen"), ("portable", "exported")]
)
def test_a_file_fits(cli, tmp_path, flavor, form):
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, 32, 3),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3),
        nn.Flatten(),
    ]
    model = nn.Sequential(*layers, nn.Linear(512, 64), nn.Linear(64, 10))
    capture(model, form, torch.zeros(2, 3, 8, 8)).save(tmp_path / "in.pt")
    save_file({"input": torch.randn(64, 3, 8, 8)}, tmp_path / "data")
    output = tmp_path / "out.pt"
    command = [
        "smash",
        tmp_path / "in.pt",
        "-o",
        output,
        "--data",
        tmp_path / "data",
        "--batch-size",
        16,
    ]
    command += ["--flavor", flavor, "-a", "rtn", "-a", "mixed_precision:group_size=32"]
    command += ["--class-axis", 1]
    refusal = cli.run(*command, "--max-size", "10000")
    assert (refusal.returncode, output.exists()) == (1, False)
    least = int(refusal.stderr.split("the least is ")[1].split()[0])
    assert cli.run(*command, "--max-size", least - 1).returncode == 1
    for most in (least, least + 9000, least + 20000):
        report = cli.json(*command, "--max-size", most)
        assert output.stat().st_size == report["search"]["chosen"]["file_bytes"] <= most
    assert report["search"]["distance"] == "kl"
    assert cli.json(*command, "--max-size", "50kB", "-a", "compile")["file_bytes"] <= 50000


def test_the_inside_of_a_fused_encoder_layer_counts(cli, tmp_path):
    layer = nn.TransformerEncoderLayer(32, 4, 256, batch_first=True)
    torch.jit.script(nn.Sequential(layer).eval()).save(tmp_path / "in.pt")
    save_file({"input": torch.randn(2, 12, 32)}, tmp_path / "data")
    search = ["-a", "rtn", "-a", "mixed_precision:bits=8,max_weights=1MB", "--dry-run"]
    report = cli.json("smash", tmp_path / "in.pt", "--data", tmp_path / "data", *search)
    assert report["search"]["utilization"]["largest_activation"] == 4 * 12 * 256


def test_a_language_models_plan_is_edited_and_replayed(cli, tiny_model, tmp_path):
    model = tiny_model(dtype=torch.bfloat16, tie_word_embeddings=True)
    output, plan = tmp_path / "out", tmp_path / "plan.json"
    command = ["smash", model, "-o", output, "--max-tokens", 1024, "--context", 128]
    search = ["--max-size", "70 kB", "--save-plan", plan, "--report", tmp_path / "r.html"]
    report = cli.json(*command, *search, "-a", "mixed_precision:sensitivity=estimated")
    assert 68000 < output.stat().st_size <= 70000
    assert {w["algorithm"] for w in report["weights"] if len(w["shape"]) == 2} == {"hadamard+gptq"}
    assert "<polyline" in (tmp_path / "r.html").read_text()

    edited = json.loads(plan.read_text())
    assert edited == report["plan"]
    name = "model.layers.0.mlp.up_proj.weight"
    edited["layers"][name] = {"Bits": "8", "pattern": "2:4"}
    plan.write_text(json.dumps(edited), encoding="utf-8-sig")
    for source in (model, model / "model.safetensors"):
        again = cli.json("smash", source, "-o", output, "-a", f"mixed_precision:plan={plan}")
        assert {w["name"]: w["format"] for w in again["weights"]}[name] == "q8_0+2:4"
    assert "is an input" in cli.error(*command, "--max-size", "1MB", "--save-plan", output)
