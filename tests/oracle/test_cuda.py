"""The CUDA kernels' machine code, and the program on a simulated GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn


@pytest.fixture(scope="module")
def disassemble(bin_dir):
    library = bin_dir.parent / "lib" / "libtorchsmash_cuda_kernels.a"
    if not library.exists():
        pytest.skip("the build found no nvcc")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return lambda *options: subprocess.check_output(
        ["cuobjdump", *options, library], text=True, env=os.environ | {"PATH": path}
    )


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_products_use_tensor_cores_and_wide_loads_and_nothing_spills(disassemble, architecture):
    _, *parts = re.split(r"Function : (\S+)", disassemble("-sass", "-arch", architecture))
    functions = dict(zip(parts[::2], parts[1::2], strict=True))
    products = set()
    for name, code in functions.items():
        found = re.search(r"8multiplyI.*FormatE(\d)E.*TypeE(\d)ELi(\d)E", name)
        if not found:
            continue
        products.add(found.groups())
        shape = "SP.16832" if found[1] in "23" else "16816"
        kind = ".BF16" if found[2] == "1" else ""
        assert set(re.findall(r"HMMA\.\S+", code)) == {f"HMMA.{shape}.F32{kind}"}, name
        assert set(re.findall(r"LDGSTS\.E\.BYPASS\.(\d+)", code)) == {"128"}, name
        assert "LDS.128" in code and "LDSM" in code, name
    assert len(products) == 4 * 2 * 4
    assert [name for name, code in functions.items() if re.search(r"\b(LDL|STL)\b", code)] == []


@pytest.fixture(scope="module")
def on_gpu(bin_dir):
    library = bin_dir.parent / "lib" / "libsimulated_gpu.so"
    if not library.exists():
        pytest.skip("a LibTorch with CUDA takes no simulated GPU")
    return ["--load-library", library, "--device", "cuda"]


def values(result):
    return {name: metric["value"] for name, metric in result["models"][-1]["metrics"].items()}


def test_asking_for_a_gpu_that_is_not_there_is_an_error(cli, on_gpu, tiny_model):
    command = ["generate", tiny_model(), "--prompt", "a"]
    assert "a LibTorch with CUDA" in cli.error(*command, "--device", "cuda")
    assert "must be cpu, cuda or cuda:N" in cli.error(*command, "--device", "gpu")
    assert "finds 1 GPU" in cli.error(*command, *on_gpu[:-1], "CUDA:1", code=3)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_language_model_runs_there(cli, on_gpu, tiny_model, tmp_path, model_type):
    model, small, text = tiny_model(model_type), tmp_path / "small", tmp_path / "text"
    text.write_text("The quick brown fox jumps over the lazy dog. " * 3)
    data = ["--data", text, "--context", 32, "--max-tokens", 32]
    report = cli.json("smash", model, "-o", small, *data, *on_gpu)
    assert {w["kernel"] for w in report["weights"] if len(w["shape"]) == 2} == {"cuda/mma_w8"}
    scoring = ["eval", model, small, *data, "--metrics", "perplexity,kl_divergence"]
    # The CPU rounds activations, and that is half of its divergence.
    expected = pytest.approx(values(cli.json(*scoring)), rel=0.01, abs=3e-4)
    assert values(cli.json(*scoring, *on_gpu)) == expected
    writing = ["generate", model, "--prompt", "The", "--max-tokens", 4]
    assert cli.json(*writing, *on_gpu)["tokens"] == cli.json(*writing)["tokens"]
    collecting = ["collect", model, *data, "-o", tmp_path / "maxima.json"]
    assert cli.json(*collecting, *on_gpu)["values"].keys() == cli.json(*collecting)["values"].keys()


class Traced(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(8, 16, 3), nn.Linear(64, 10)

    def forward(self, x):
        order = torch.tensor(range(63, -1, -1))
        return self.fc(self.conv(x).flatten(1)[:, order] + torch.arange(64) / 64)


@pytest.mark.parametrize("flavor", ["portable", "runtime"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_runs_there_and_its_file_names_no_gpu(cli, on_gpu, tmp_path, flavor):
    torch.manual_seed(0)
    x, model, small = torch.randn(8, 8, 4, 4), tmp_path / "in.pt", tmp_path / "out.pt"
    torch.jit.freeze(torch.jit.trace(Traced().eval(), x)).save(model)
    save_file({"input": x}, tmp_path / "data")
    data = ["--data", tmp_path / "data", "--batch-size", 4]
    cli.json("smash", model, "-o", small, "-a", "gptq:bits=8", "--flavor", flavor, *data, *on_gpu)
    scores = cli.json("eval", model, small, "--metrics", "sqnr,latency:runs=3", *data, *on_gpu)
    assert values(scores)["sqnr"] > 35
    if flavor == "portable":
        assert torch.allclose(torch.jit.load(small)(x), torch.jit.load(model)(x), atol=0.02)
