"""Models that go through the program alike as .pt2 programs and as TorchScript."""

from pathlib import Path

import pytest
import torch
from model_files import EXACT, FORMS, SCRIPT_FORMS, Tied, capture, load_stock, run_exporter
from safetensors.torch import load_file, save_file
from torch import nn

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(deprecated|Tracer|not supported in)"),
    pytest.mark.usefixtures("seeded_without_gradients"),
]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_weights(smash, check_output, form):
    model, ids = Tied(), torch.randint(512, (2, 9))
    report = smash(capture(model, form, ids), "-a", EXACT)
    packed = sorted((w["role"], w["shape"]) for w in report["weights"] if w["algorithm"])
    tables = [("embedding", [1, 32, 64]), ("embedding", [512, 64])]
    assert packed == tables + [("linear", [64, 64])] * 4
    assert [w["skipped"] for w in report["weights"]].count("a mask or coordinates") == 1
    # A trace's code is a good part of so small a file, and its names vary with earlier tests.
    assert report["file_bytes"] < 0.42 * report["original_file_bytes"]
    assert "slower" in report["warnings"][0]
    check_output(model(ids), ids)


@pytest.mark.parametrize("form", ["traced", "exported"])
def test_a_calibrated_file_needs_neither_its_source_nor_its_data(
    smash, check_output, tmp_path, form
):
    model, x = nn.Linear(64, 64), torch.randn(128, 64)
    save_file({"input": x}, tmp_path / "samples")
    arguments = ["-a", "gptq:bits=8,activations=float", "--data", tmp_path / "samples", "--strict"]
    smash(capture(model, form, x), *arguments)
    before = load_stock(tmp_path / "out.pt")(x)
    (tmp_path / "in.pt").unlink()
    (tmp_path / "samples").unlink()
    check_output(model(x), x)
    torch.testing.assert_close(load_file(tmp_path / "result")["output"], before)


@pytest.mark.parametrize("form", ["scripted", "exported"])
def test_instances_of_one_class_can_differ(smash, check_output, form):
    model, ids = Tied(), torch.randint(512, (2, 9))
    algorithms = ["-a", f"{EXACT},include=layers.0", "-a", "half:include=layers.1"]
    report = smash(capture(model, form, ids), *algorithms)
    formats = {weight["name"]: weight["format"] for weight in report["weights"]}
    assert [formats[f"layers.{i}.weight"] for i in range(3)] == ["q8_0", "f16", "f32"]
    check_output(model(ids), ids)


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2)

    def forward(self, x):
        return self.attention(x, x, x)[0]


@pytest.mark.parametrize("form", ["traced", "frozen", "exported"])
@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (SelfAttention, [[16, 16], [48, 16]]),
        (lambda: nn.TransformerEncoderLayer(16, 2, 32), [[16, 16], [16, 32], [32, 16], [48, 16]]),
    ],
    ids=["attention", "encoder layer"],
)
def test_attention_has_its_projections_compressed(smash, check_output, make, shapes, form):
    model, x = make(), torch.randn(5, 2, 16)
    report = smash(capture(model, form, x), "-a", EXACT, "--strict")
    assert sorted(w["shape"] for w in report["weights"] if w["algorithm"]) == shapes
    check_output(model(x), x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(32, 128, 2, bidirectional=True)
        self.gru = nn.GRU(256, 32)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0]


@pytest.mark.parametrize("form", [*SCRIPT_FORMS, "exported"])
def test_recurrent_models(smash, check_output, form):
    model, x = Recurrent(), torch.randn(3, 5, 32)
    # On a GPU, all weights and biases of an RNN share one storage.
    flat = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(flat, model.parameters())
    report = smash(capture(model, form, x), "-a", EXACT)
    assert {w["role"] for w in report["weights"] if len(w["shape"]) == 2} == {"recurrent"}
    assert report["file_bytes"] < 0.31 * report["original_file_bytes"]
    check_output(model(x), x)


@pytest.mark.parametrize("form", ["traced", "exported", "decomposed"])
def test_a_compressed_graph_is_fused_and_profiled(cli, smash, check_output, tmp_path, form):
    model = nn.Sequential(
        nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, groups=64)
    )
    x = torch.randn(2, 3, 48, 48)
    model(x)
    smash(capture(model, form, x), "-a", EXACT)
    check_output(model(x), x)
    fused = cli.json("inspect", tmp_path / "out.pt")["fused_ops"]
    assert fused["convolution_block"] == 1 and any(ops.endswith("+relu") for ops in fused)
    options = ["--data", tmp_path / "data", "--batch-size", 2, "--metrics", "disk_memory"]
    (result,) = cli.json("eval", tmp_path / "out.pt", *options, "--profile")["models"]
    assert {"convolution_block": 1}.items() <= {
        r["op"]: r["calls"] for r in result["profile"]
    }.items()


@pytest.mark.parametrize("form", ["traced", "exported", "decomposed"])
def test_compile_folds_norms_and_keeps_names(smash, check_output, tmp_path, form):
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.Dropout(), nn.Conv2d(32, 8, 1)
    )
    x = torch.randn(2, 3, 9, 9)
    model(x)
    report = smash(capture(model, form, x), "-a", "compile", "-a", f"{EXACT},exclude=3")
    formats = {weight["name"]: weight["format"] for weight in report["weights"]}
    formats.pop("1.num_batches_tracked", None)  # A program keeps the buffers that it does not read.
    assert formats == {"0.weight": "q8_0", "0.bias": "f32", "3.weight": "f32", "3.bias": "f32"}
    loaded = load_stock(tmp_path / "out.pt")
    graph = str(loaded.inlined_graph if form == "traced" else loaded.graph)
    assert "batch_norm" not in graph.replace("%batch_norm", "")  # The result keeps its name.
    assert ("dropout" in graph) == (form == "exported")
    check_output(model(x), x)


@pytest.mark.parametrize(
    ("kind", "source"),
    [("torchscript", "llama"), ("pt2", "llama"), ("pt2", "sentence-transformers/all-MiniLM-L6-v2")],
)
def test_the_export_scripts(cli, check_output, hub_folder, tiny_model, tmp_path, kind, source):
    root = Path(__file__).parents[2]
    names = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = tiny_model(source) if source == "llama" else hub_folder(source, names)
    options = ["--data", root / "LICENSE", "--samples", "4", "--length", "32"]
    run_exporter(kind, *["--freeze"] * (kind != "pt2"), folder, tmp_path / "in.pt", *options)
    report = cli.json("smash", tmp_path / "in.pt", "-o", tmp_path / "out.pt", "-a", EXACT)
    assert report["bytes"] < 0.28 * report["original_bytes"]

    data = tmp_path / "in.data.safetensors"
    inputs = [tensor for name, tensor in sorted(load_file(data).items()) if name != "label"]
    check_output(load_stock(tmp_path / "in.pt")(*inputs), *inputs)
    result = cli.json("eval", tmp_path / "in.pt", tmp_path / "out.pt", "--data", data)
    metrics = result["models"][1]["metrics"]
    assert metrics["sqnr"]["value"] > 30
    text = ["--data", root / "LICENSE", "--max-samples", 4, "--context", 32, "--metrics", "sqnr"]
    result = cli.json("eval", tmp_path / "in.pt", tmp_path / "out.pt", *text)
    # The exporter drops a text's short last window, and so picks other windows.
    expected = pytest.approx(metrics["sqnr"]["value"], abs=1 if source == "llama" else 1e-9)
    assert result["models"][1]["metrics"]["sqnr"]["value"] == expected
    assert ("perplexity" in metrics) == ("kl_divergence" in metrics) == (source == "llama")
