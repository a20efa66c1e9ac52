"""Metrics against torchmetrics and their papers' formulas, through `eval`."""

import csv
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from model_files import run_exporter
from safetensors.torch import save_file
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchmetrics import functional as tm
from torchmetrics.image.fid import FrechetInceptionDistance

ROOT = Path(__file__).parents[2]


class Noisy(nn.Module):
    def __init__(self, amount):
        super().__init__()
        self.amount = amount

    def forward(self, x):
        return x + self.amount * (x * 999).sin()


@pytest.fixture
def evaluate(cli, tmp_path):
    """The last model's values, which must be the same at two batch sizes."""
    torch.manual_seed(0)

    def run(models, tensors, metrics, sizes=(3, 64)):
        paths = [tmp_path / f"{i}.pt" for i in range(len(models))]
        for model, path in zip(models, paths, strict=True):
            (model if isinstance(model, torch.jit.ScriptModule) else torch.jit.script(model)).save(
                path
            )
        save_file({name: t.clone() for name, t in tensors.items()}, tmp_path / "data")
        command = ["eval", *paths, "--data", tmp_path / "data", "--metrics", ",".join(metrics)]
        results = [cli.json(*command, "--batch-size", n)["models"][-1]["metrics"] for n in sizes]
        for name, result in results[0].items():
            assert result["stderr"] == pytest.approx(results[-1][name]["stderr"], rel=1e-2), name
        return [{name: m["value"] for name, m in result.items()} for result in results]

    return run


def check(evaluate, models, tensors, expected):
    requests = [f"{text}{',' if ':' in text else ':'}name={i}" for i, text in enumerate(expected)]
    for values in evaluate(models, tensors, requests):
        for i, (text, value) in enumerate(expected.items()):
            assert values[str(i)] == pytest.approx(float(value), rel=1e-5, abs=1e-5), text


def test_class_metrics(evaluate):
    labels = torch.randint(7, (50,))
    x = torch.randn(50, 9) + 2 * nn.functional.one_hot(labels, 9)
    x[:, 8] -= 99  # A class that is never true and never predicted.
    labels[4] = -100
    y = Noisy(0.8)(x)
    task = {"task": "multiclass", "num_classes": 9, "ignore_index": -100}
    expected = {
        "accuracy": tm.accuracy(y, labels, **task),
        "accuracy:k=3,call_type=gt_y": tm.accuracy(y, labels, top_k=3, **task),
        "perplexity": tm.text.perplexity(y[None], labels[None], ignore_index=-100),
        "top1_agreement": tm.accuracy(y, x.argmax(1), **task),
        "recall:call_type=pairwise": tm.recall(y, x.argmax(1), average="macro", **task),
        "kl_divergence": tm.kl_divergence(x.log_softmax(1), y.log_softmax(1), log_prob=True),
        "cosine_similarity": tm.cosine_similarity(y, x, reduction="mean"),
        "mse": tm.mean_squared_error(y, x),
        "sqnr": tm.audio.signal_noise_ratio(y.flatten(), x.flatten()),
        "sqnr:call_type=pairwise_gt_y": tm.audio.signal_noise_ratio(y.flatten(), x.flatten()),
    }
    for name, oracle in {"precision": tm.precision, "recall": tm.recall, "f1": tm.f1_score}.items():
        for average in ("macro", "micro", "weighted"):
            expected[f"{name}:average={average}"] = oracle(y, labels, average=average, **task)
    check(evaluate, [nn.Identity(), Noisy(0.8)], {"input": x, "label": labels}, expected)


def test_binary_classes(evaluate):
    x, labels = torch.randn(40, 2), torch.randint(2, (40,))
    expected = {"f1:average=binary": tm.f1_score(x.argmax(1), labels, task="binary")}
    check(evaluate, [nn.Identity()], {"input": x, "label": labels}, expected)


def smooth_images(count, height, width):
    return nn.functional.interpolate(torch.rand(count, 3, 9, 9), (height, width), mode="bilinear")


def test_image_metrics(evaluate):
    x = smooth_images(4, 177, 190)
    y = Noisy(0.05)(x)
    pixels = np.pad(
        (255 * y).clamp(0, 255).round().double(), [(0, 0)] * 2 + [(1, 1)] * 2, "reflect"
    )
    corners = sum(np.roll(pixels, (i, j), (2, 3)) for i in (-1, 1) for j in (-1, 1))
    expected = {
        "psnr": tm.image.peak_signal_noise_ratio(y, x, 1.0),
        "psnr:min=-1,max=3,call_type=y_x": tm.image.peak_signal_noise_ratio(y, x, 4.0),
        "ssim": tm.image.structural_similarity_index_measure(y, x, data_range=1.0),
        "msssim": tm.image.multiscale_structural_similarity_index_measure(y, x, data_range=1.0),
        "sharpness": (2 * corners - 8 * pixels)[..., 1:-1, 1:-1].var((2, 3)).mean(),
    }
    check(evaluate, [nn.Identity(), Noisy(0.05)], {"input": x}, expected)


class Apart(nn.Module):
    def forward(self, a, b):
        return (a - b).abs().mean((1, 2, 3))


def cmmd(a, b):
    def kernel(x, y):
        x, y = (nn.functional.normalize(t.double()) for t in (x, y))
        return (-(torch.cdist(x, y) ** 2) / (2 * 10**2)).exp().mean()

    return 1000 * (kernel(a, a) + kernel(b, b) - 2 * kernel(a, b))


@torch.no_grad()
@pytest.mark.parametrize("width", [6, 40])
def test_network_metrics(evaluate, tmp_path, width):
    x, real = smooth_images(25, 12, 12), torch.rand(25, 3, 12, 12) ** 2
    y = Noisy(0.3)(x).clamp(0, 1)
    networks = {
        "features": nn.Sequential(nn.Flatten(), nn.Linear(432, width), nn.Tanh()),
        "scorer": nn.Sequential(nn.Flatten(), nn.Linear(432, 1)),
        "apart": Apart(),
    }
    for name, network in networks.items():
        torch.jit.script(network).save(tmp_path / name)
    features = networks["features"]
    features.num_features = width

    def fid(truth):
        metric = FrechetInceptionDistance(features)
        metric.update(truth, real=True)
        metric.update(y, real=False)
        return metric.compute()

    expected = {
        f"fid:network={tmp_path}/features": fid(real),
        f"fid:network={tmp_path}/features,call_type=pairwise": fid(x),
        f"cmmd:network={tmp_path}/features": cmmd(features(real), features(y)),
        f"lpips:network={tmp_path}/apart": Apart()(x, y).mean(),
        f"arniqa:network={tmp_path}/scorer": networks["scorer"](y).mean(),
    }
    check(evaluate, [nn.Identity(), Noisy(0.3)], {"input": x, "label": real}, expected)


@pytest.mark.parametrize("kind", ["pt2", "torchscript"])
@torch.no_grad()
def test_clip_score_through_the_export_script(evaluate, tmp_path, kind):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    text = sizes | {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 49}
    config = transformers.CLIPConfig(
        text_config=text,
        vision_config=sizes | {"image_size": 16, "patch_size": 8},
        projection_dim=8,
    )
    clip = transformers.CLIPModel(config).eval()
    ids = torch.randint(49, (6, 7))
    ids[:, 4:] = 49

    def painter():
        layers = [nn.Embedding(50, 4), nn.Flatten(), nn.Linear(28, 1008), nn.Sigmoid()]
        return nn.Sequential(*layers, nn.Unflatten(1, (3, 16, 21)))

    painters = [painter(), painter()]
    first, second = (clip(ids, (paint(ids)[..., 2:18] - 0.4) / 0.25) for paint in painters)
    # The score stops at zero, where it would prove nothing.
    if second.logits_per_text.trace() < 0:
        clip.text_projection.weight.neg_()
    clip.save_pretrained(tmp_path / "clip")
    settings = {"image_mean": [0.4] * 3, "image_std": [0.25] * 3}
    (tmp_path / "clip" / "preprocessor_config.json").write_text(json.dumps(settings))
    run_exporter(kind, "--metric-network", "clip", tmp_path / "clip", tmp_path / "clip.pt")

    expected = {
        f"clip_score:network={tmp_path}/clip.pt": 100
        * (second.image_embeds * second.text_embeds).sum(1).mean().abs(),
        f"clip_score:network={tmp_path}/clip.pt,call_type=pairwise": 100
        * (first.image_embeds * second.image_embeds).sum(1).mean(),
    }
    check(evaluate, painters, {"input": ids}, expected)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        self.lstm = nn.LSTM(32, 16, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        y = self.lstm(self.encoder(x))[0]
        y = nn.functional.scaled_dot_product_attention(y, y, y)
        return torch.einsum("bij,bkj->bik", y, y)


def test_counts_of_torchscript(cli, evaluate, tmp_path):
    model, x = Mixed().eval(), torch.randn(2, 10, 32)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1)  # Freezing would merge equal ones.
    math_only = nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)
    with FlopCounterMode(display=False) as counter, math_only, torch.backends.mkldnn.flags(False):
        model(x)
    expected = {
        "total_macs": counter.get_total_flops() / 2 / len(x),
        "total_params": sum(p.numel() for p in model.parameters()),
    }
    torch.jit.script(model).save(tmp_path / "float.pt")
    cli.json("smash", tmp_path / "float.pt", "-o", tmp_path / "small.pt")
    frozen = torch.jit.freeze(torch.jit.trace(model, x, check_trace=False))
    for variant in (model, frozen):
        assert evaluate([variant], {"input": x}, expected, sizes=[2]) == [expected]
    result = cli.json(
        "eval", tmp_path / "small.pt", "--data", tmp_path / "data", "--metrics", ",".join(expected)
    )
    assert {name: m["value"] for name, m in result["models"][0]["metrics"].items()} == expected


def test_every_cost_of_a_language_model_in_every_report(cli, tiny_model, tmp_path):
    model, small = tiny_model(), tmp_path / "small"
    telemetry = ["--telemetry", tmp_path / "counts"]
    cli.json("smash", model, "-o", small, "--report", tmp_path / "smash.html", *telemetry)
    assert "error, % of the weight" in (tmp_path / "smash.html").read_text()
    metrics = "kl_divergence,efficiency,prefill_speed:runs=6,decode_speed:runs=6,training_memory"
    reports = [
        part for kind in ("html", "json", "csv") for part in ("--report", tmp_path / f"r.{kind}")
    ]
    result = cli.json(
        "eval", model, small, "--max-tokens", 128, "--metrics", metrics, *reports, *telemetry
    )
    assert json.loads((tmp_path / "r.json").read_text()) == result
    with (tmp_path / "r.csv").open(newline="") as file:
        rows = {(row["model"], row["metric"]): float(row["value"]) for row in csv.DictReader(file)}
    assert rows == {
        (m["model"], name): r["value"] for m in result["models"] for name, r in m["metrics"].items()
    }
    assert min(value for (_, name), value in rows.items() if name != "sparsity") > 0
    protocol = result["models"][1]["metrics"]["latency"]["protocol"]
    assert {"load_ms", "first_call_ms", "p95", "threads", "verdict"} <= set(protocol)
    assert protocol["interleaved"]
    assert "Size against quality" in (tmp_path / "r.html").read_text()
    for function in ("smash", "save", "load", "call"):
        assert f'function="{function}",status="success"' in (tmp_path / "counts").read_text()
    assert ".html" in cli.error("eval", model, "--report", tmp_path / "r.txt")
    assert "is an input" in cli.error("eval", model, "--report", model / "config.json")


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_a_file_and_its_copy_are_timed_alike_in_either_order(cli, tmp_path, names):
    torch.jit.script(nn.Linear(64, 64)).save(tmp_path / "a")
    (tmp_path / "b").write_bytes((tmp_path / "a").read_bytes())
    save_file({"input": torch.ones(4, 64)}, tmp_path / "data")
    arguments = ["--data", "data", "--batch-size", 4, "--threads", 1, "--metrics", "latency:runs=6"]
    models = cli.json("eval", *names, *arguments, cwd=tmp_path)["models"]
    expected = {"threads": 1, "input_shape": [4, 64], "runs": 6, "warm_ups": 2}
    for latency in (model["metrics"]["latency"] for model in models):
        protocol = latency["protocol"]
        assert protocol.items() >= expected.items()
        assert protocol["load_ms"] > 0 and protocol["first_call_ms"] > 0
        assert protocol["p95"] >= latency["value"]
    assert protocol["interleaved"] and protocol["reference"] == models[0]["model"]


def test_default_metrics_suit_the_output(cli, tmp_path):
    for name, model in {"same": nn.Identity(), "noisy": Noisy(0.1)}.items():
        torch.jit.script(model).save(tmp_path / name)
    command = ["eval", tmp_path / "same", tmp_path / "noisy", "--data", tmp_path / "data"]
    save_file({"input": torch.rand(9, 3, 4, 4)}, tmp_path / "data")
    metrics = cli.json(*command, "--max-samples", 5, "--batch-size", 3)["models"][1]["metrics"]
    assert set(metrics) == {"cosine_similarity", "sqnr", "latency", "disk_memory"}
    assert metrics["sqnr"]["protocol"]["samples"] == 5
    save_file({"input": torch.rand(8)}, tmp_path / "data")
    classes = ["--batch-size", 4, "--metrics", "kl_divergence"]
    assert "one score a sample" in cli.run(*command, *classes).stderr
    save_file({"input": torch.rand(8, 3), "label": torch.zeros(8, 3)}, tmp_path / "data")
    command += ["--metrics", "accuracy"]
    assert "as a regressor's" in cli.run(*command).stderr
    assert "no single best class" in cli.run(*command, "--class-axis", 1).stderr


def test_the_custom_algorithm_example(bin_dir):
    assert len((ROOT / "examples" / "custom_algorithm.cpp").read_text().splitlines()) < 40
    program = bin_dir / "custom_algorithm"
    assert "q4_0" in subprocess.run([program], capture_output=True, text=True, check=True).stdout


def test_the_custom_metric_example(bin_dir):
    assert len((ROOT / "examples" / "custom_metric.cpp").read_text().splitlines()) < 30
    output = subprocess.run([bin_dir / "custom_metric"], capture_output=True, text=True, check=True)
    assert 0 < float(output.stdout.split("worst_change")[1].split()[0]) < 1
