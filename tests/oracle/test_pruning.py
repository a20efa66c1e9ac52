"""Pruning of bare checkpoints, from the command line, against PyTorch and the gguf package."""

import gzip
import re
import subprocess

import gguf
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn.utils import prune
from transformers import AutoModelForCausalLM


@pytest.fixture
def compress(cli, tmp_path):
    """Returns the result of `smash`, and the tensors and metadata of its float export."""

    def run(tensors, *algorithms):
        save_file(tensors, tmp_path / "in", {"origin": "a test"})
        options = [word for algorithm in algorithms for word in ("-a", algorithm)]
        result = cli.json("smash", tmp_path / "in", "-o", tmp_path / "out", *options)
        cli.json("export", tmp_path / "out", "-o", tmp_path / "float", "--to", "float")
        with safe_open(tmp_path / "float", "pt") as file:
            return result, load_file(tmp_path / "float"), file.metadata()

    return run


@pytest.mark.parametrize("name", ["q4_0", "q8_0"])
def test_prune_then_quantize_equals_pytorch_then_gguf(compress, tmp_path, name):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1500), torch.nn.Linear(64, 32))
    tensors = model.state_dict() | {"steps": torch.tensor(7)}
    algorithms = ["magnitude:sparsity=0.6,scope=global", f"rtn:format={name}"]
    result, exported, metadata = compress(tensors, *algorithms)

    assert result["output"] == str(tmp_path / "out")
    assert result["file_bytes"] == (tmp_path / "out").stat().st_size
    assert (result["format"], result["tensors"]) == (name, 5)
    assert result["sparsity"] == pytest.approx(0.6, abs=1e-6)
    assert result["bits"] < {"q4_0": 3.2, "q8_0": 4.8}[name]
    assert (metadata["sparsity"], metadata["quantization"]) == ("0.6000", name.upper())
    assert metadata["origin"] == "a test"

    prune.global_unstructured([(m, "weight") for m in model], prune.L1Unstructured, amount=0.6)
    kind = gguf.GGMLQuantizationType[name.upper()]
    for i, layer in enumerate(model):
        theirs = gguf.dequantize(gguf.quantize(layer.weight.detach().numpy(), kind), kind)
        tensors[f"{i}.weight"] = torch.from_numpy(theirs)
    torch.testing.assert_close(exported, dict(tensors), rtol=0, atol=0)


@pytest.mark.parametrize("sparsity", [0.1, 0.37, 0.5, 0.99])
def test_the_sparsity_is_exact_when_magnitudes_tie(compress, sparsity):
    torch.manual_seed(0)
    tensors = {name: torch.randint(1, 3, (100, 50)).bfloat16() for name in "abc"}
    result, exported, metadata = compress(tensors, f"magnitude:sparsity={sparsity},scope=global")
    zeros = [int((tensor == 0).sum()) for tensor in exported.values()]
    assert sum(zeros) == round(sparsity * 15000)
    assert max(zeros) - min(zeros) < 200
    assert result["sparsity"] == pytest.approx(sparsity)
    assert metadata["quantization"] == "none"


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_transformers_runs_an_export_as_we_run_the_original(cli, tiny_model, tmp_path, model_type):
    folder = tiny_model(model_type)
    algorithms = ["-a", "magnitude:pattern=2:4", "-a", "rtn:activations=float"]
    cli.json("smash", folder, "-o", tmp_path / "out", *algorithms)
    cli.json(
        "export", tmp_path / "out", "-o", folder / "model.safetensors", "--to", "float", "--force"
    )
    ours = cli.json("generate", tmp_path / "out", "--prompt", "!", "--max-tokens", 8)["tokens"]
    model = AutoModelForCausalLM.from_pretrained(folder)
    theirs = model.generate(torch.tensor([[0]]), max_new_tokens=len(ours), eos_token_id=None)
    assert ours and theirs[0, 1:].tolist() == ours


def test_bad_arguments(cli, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    save_file({"w": torch.ones(8, 8)}, source)
    assert "0 to 1" in cli.error("smash", source, "-o", output, "-a", "magnitude:sparsity=90")
    assert "no architecture" in cli.error("smash", source, "-o", output, "--data", source)
    assert "is an input" in cli.error("smash", source, "-o", source)
    assert "export target" in cli.error("export", source, "-o", output, "--to", "onnx")
    assert cli.json("smash", source, "--dry-run", "-a", "random")["sparsity"] == 0.5
    assert not output.exists()


def test_the_example_learns_under_its_masks(bin_dir, tmp_path):
    torch.manual_seed(0)
    patterns = torch.rand(10, 28, 28)
    for split in ("train", "t10k"):
        labels = torch.randint(10, (2560,))
        images = 127 * (patterns[labels] + torch.rand(2560, 28, 28))
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + b"".join(n.to_bytes(4) for n in array.shape)
            content = header + array.byte().numpy().tobytes()
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(content, 1))
    command = [bin_dir / "gradual_pruning", tmp_path, tmp_path / "out"]
    output = subprocess.check_output(command, text=True)
    sparsity, accuracy = re.search(r"([\d.]+)% pruned +([\d.]+)%", output).groups()
    assert float(sparsity) >= 90
    assert float(accuracy) > 95
