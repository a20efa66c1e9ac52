"""The CUDA kernels' machine code, and the program on a simulated GPU."""

import re
import subprocess

import cuda_counts
import pytest
import torch
from model_files import capture, load_stock
from safetensors.torch import load_file, save_file
from torch import nn


@pytest.fixture(scope="module")
def kernels(bin_dir):
    library = bin_dir.parent / "lib" / "libtorchsmash_cuda_kernels.a"
    if not library.exists():
        pytest.skip("the build found no nvcc")
    return library


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_products_use_tensor_cores_and_wide_loads_and_nothing_spills(kernels, architecture):
    products = set()
    for name, instructions in cuda_counts.disassemble(kernels, architecture).items():
        code = "\n".join(line for _, line in instructions)
        assert not re.search(r"\b(LDL|STL)\b", code), name
        found = re.search(r"8multiplyI.*FormatE(\d)E.*TypeE(\d)ELb(\d)ELi(\d+)E", name)
        if not found or (int(found[4]) >= 8 and architecture == "sm_80"):
            continue
        products.add(found.groups())
        sparse, depth = (".SP", 32) if found[1] in "34" else ("", 16)
        kind = ".BF16" if found[2] == "1" else ""
        expected = f"HMMA{sparse}.168{depth}.F32{kind}"
        if int(found[4]) >= 8:
            expected = f"HGMMA{sparse}.64x{8 * int(found[4])}x{depth}.F32{kind}"
            # The compiler waits after each one if it cannot prove that they may overlap.
            assert "DEPBAR.LE gsb0, 0x1" in code, name
        assert set(re.findall(r"HG?MMA\.\S+", code)) == {expected}, name
        assert set(re.findall(r"LDGSTS\.E\.BYPASS\.(\d+)", code)) == {"128"}, name
        assert "LDS.128" in code, name
    assert len(products) == 5 * 2 * 2 * (3 if architecture == "sm_80" else 5)


KNOWN_LOOP = """
template <int kSteps> __global__ void loop(float* out, unsigned a, int trips) {
  float d[4] = {};
  a += threadIdx.x;
#pragma unroll 1
  for (int trip = 0; trip < trips; ++trip) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) asm volatile("fma.rn.f16x2 %0, %0, %0, %0;" : "+r"(a));
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                 "{%0,%1,%2,%3}, {%4,%4}, {%4}, {%0,%1,%2,%3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a));
  }
  *out = d[0] + d[1] + d[2] + d[3];
}
template __global__ void loop<10>(float*, unsigned, int);
template __global__ void loop<50>(float*, unsigned, int);
"""


def test_counting_finds_the_length_of_a_known_loop(kernels, tmp_path):
    source, compiled = tmp_path / "loop.cu", tmp_path / "loop.o"
    source.write_text(KNOWN_LOOP)
    cache = (kernels.parents[1] / "CMakeCache.txt").read_text()
    nvcc = re.search(r"CUDAToolkit_NVCC_EXECUTABLE:\w+=(.*)", cache)[1]
    subprocess.check_call([nvcc, "-arch=sm_90", "-c", source, "-o", compiled])
    functions = cuda_counts.disassemble(compiled, "sm_90").values()
    short, long = sorted(map(cuda_counts.main_loop_length, functions))
    assert long - short == 40
    # Besides the mma there are a counter, its test and a branch, and perhaps moves.
    assert 10 + 4 <= short <= 10 + 8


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
    # In float32, the output layer's float activations go to cuBLAS.
    kernels = [w["kernel"] for w in report["weights"] if len(w["shape"]) == 2]
    assert kernels.count("cuda/dequantize") == 1 and "cuda/mma_w5" in kernels
    scoring = ["eval", model, small, *data, "--metrics", "perplexity,kl_divergence"]
    # The CPU rounds activations, and that is half of its divergence.
    expected = pytest.approx(values(cli.json(*scoring)), rel=0.01, abs=3e-4)
    assert values(cli.json(*scoring, *on_gpu)) == expected
    writing = ["generate", model, "--prompt", "The", "--max-tokens", 4]
    for dtype in ([], ["--dtype", "F32"]):
        assert cli.json(*writing, *on_gpu, *dtype)["tokens"] == cli.json(*writing)["tokens"]
    collecting = ["collect", model, *data, "-o", tmp_path / "maxima.json"]
    assert cli.json(*collecting, *on_gpu)["values"].keys() == cli.json(*collecting)["values"].keys()


def test_the_type_to_compute_in_can_be_chosen(cli, on_gpu, tiny_model, tmp_path):
    model, text = tiny_model(), tmp_path / "text"
    text.write_text("The quick brown fox jumps over the lazy dog. ")
    scoring = ["eval", model, "--data", text, "--context", 32, "--metrics", "perplexity", *on_gpu]
    exact, *halves = (
        values(cli.json(*scoring, "--dtype", name))["perplexity"] for name in ("f32", "f16", "bf16")
    )
    assert len({exact, *halves}) == 3
    assert halves == pytest.approx([exact, exact], rel=0.02)
    assert "must be f32, f16 or bf16" in cli.error(*scoring, "--dtype", "int8")


def test_gemma_computes_in_a_type_that_holds_its_activations(cli, on_gpu, tiny_model):
    weights = tiny_model("gemma3_text", head_dim=16) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    tensors["model.layers.0.post_feedforward_layernorm.weight"][:8] = 6e4
    save_file(tensors, weights)
    writing = ["generate", weights.parent, "--prompt", "The", "--max-tokens", 2]
    expected = cli.json(*writing, *on_gpu, "--dtype", "bf16")["tokens"]
    assert cli.json(*writing, *on_gpu)["tokens"] == expected
    assert "bf16 has a wider range" in cli.error(*writing, *on_gpu, "--dtype", "f16")


class Traced(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(8, 16, 3), nn.Linear(64, 10)

    def forward(self, x):
        order = torch.tensor(range(63, -1, -1))
        return self.fc(self.conv(x).flatten(1)[:, order] + torch.arange(64) / 64)


@pytest.mark.parametrize(
    ("form", "flavor"), [("frozen", "portable"), ("frozen", "runtime"), ("exported", "portable")]
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_graph_runs_there_and_its_file_names_no_gpu(cli, on_gpu, tmp_path, form, flavor):
    torch.manual_seed(0)
    x, model, small = torch.randn(8, 8, 4, 4), tmp_path / "in.pt", tmp_path / "out.pt"
    capture(Traced(), form, x).save(model)
    save_file({"input": x}, tmp_path / "data")
    data = ["--data", tmp_path / "data", "--batch-size", 4]
    cli.json("smash", model, "-o", small, "-a", "gptq:bits=8", "--flavor", flavor, *data, *on_gpu)
    scores = cli.json("eval", model, small, "--metrics", "sqnr,latency:runs=3", *data, *on_gpu)
    assert values(scores)["sqnr"] > 35
    if flavor == "portable":
        assert torch.allclose(load_stock(small)(x), load_stock(model)(x), atol=0.02)
