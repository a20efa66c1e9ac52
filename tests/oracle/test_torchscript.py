"""TorchScript files from Python, through the program, and back into Python."""

import os
import subprocess
import sys
import zipfile

import pytest
import torch
from model_files import EXACT, SCRIPT_FORMS, Tied, capture, cosine
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(deprecated|nested|Tracer|not supported in)"),
    pytest.mark.usefixtures("seeded_without_gradients"),
]


def test_each_form_of_one_layer_gives_a_similar_size(smash):
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    reports = [smash(capture(model, form, x)) for form in SCRIPT_FORMS]
    for report in reports:
        packed = [(w["shape"], w["bytes"]) for w in report["weights"] if w["algorithm"]]
        assert packed == [([64, 64], 64 * 68)]
    sizes = [report["file_bytes"] for report in reports]
    assert max(sizes) < 1.2 * min(sizes)


@pytest.mark.parametrize("flavor", ["portable", "runtime"])
def test_eight_bits_need_no_quantized_engine(bin_dir, smash, tmp_path, flavor):
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    smash(capture(model, "traced", x), "-a", EXACT, "--flavor", flavor)
    with zipfile.ZipFile(tmp_path / "out.pt") as archive:
        content = b"".join(archive.read(name) for name in archive.namelist()).lower()
    for mark in (b"qint8", b"quint8", b"quantized::", b"ops.quantized", b"classes.quantized"):
        assert mark not in content
    save_file({"input": x}, tmp_path / "data")
    command = [bin_dir / "run_script", "out.pt", "data", "result"]
    no_simd = os.environ | {"TORCHSMASH_ISA": "portable"}
    subprocess.run(command, cwd=tmp_path, env=no_simd, check=True)
    assert 0.999 < cosine(load_file(tmp_path / "result")["output"], model(x)) < 1


@pytest.mark.parametrize(
    "kernels", ["portable", "avx2", "avx2-vnni", "avx512", "cascade-lake-vnni", "avx512-vnni"]
)
def test_one_file_of_extreme_codes_runs_alike_on_all_kernels(bin_dir, smash, tmp_path, kernels):
    model, x = nn.Linear(256, 64, bias=False), torch.randn(5, 256).sign()
    model.weight.copy_(127 * model.weight.sign())
    model.weight[0], model.weight[1], x[0], x[1] = 127, -127, 1, -1
    smash(capture(model, "traced", x), "-a", "rtn:format=q8_0")
    save_file({"input": x}, tmp_path / "data")
    result = subprocess.run(
        [bin_dir / "run_script", "out.pt", "data", "result"],
        cwd=tmp_path,
        env=os.environ | {"TORCHSMASH_ISA": kernels},
        capture_output=True,
        text=True,
    )
    if kernels != "portable" and "this CPU runs only" in result.stderr:
        pytest.skip(f"this CPU has no {kernels}")
    assert result.returncode == 0, result.stderr
    output = load_file(tmp_path / "result")["output"]
    # Each input has the code 63, which leaves the headroom for a pair of them.
    torch.testing.assert_close(output, model(x), rtol=1e-5, atol=1e-2)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        for step in range(x.size(0)):
            weight = self.a.weight if step % 2 == 0 else self.b.weight
            x = self.a(x) if bool(x.sum() > 1e9) else x + x @ weight.T
        return x


def encoder(**settings):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, **settings)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=not settings)


class Padded(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.encoder = encoder(**settings)

    def forward(self, x):
        padding = torch.arange(x.size(1))[None] > torch.arange(x.size(0))[:, None] + 1
        return self.encoder(x, src_key_padding_mask=padding)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(32, 4, batch_first=True)

    def forward(self, x):
        later = torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)
        y, weights = self.attention(x, x, x, attn_mask=later)
        assert weights is not None
        return weights @ y


class Colliding(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = [torch.randn(32, 32)]
        self.w_0 = nn.Parameter(torch.randn(32, 32))

    def forward(self, x):
        return x @ self.w[0] @ self.w_0


MODELS = {
    "similar names": Colliding,
    "control flow": Branching,
    "encoder layer": lambda: nn.TransformerEncoderLayer(32, 4, 64, batch_first=True),
    "slow encoder layer": lambda: nn.TransformerEncoderLayer(32, 4, 64),
    "nested encoder": Padded,
    "masked encoder": lambda: Padded(norm_first=True, activation="gelu"),
    "attention": Attending,
}


@pytest.mark.parametrize("name", MODELS)
def test_scripted_models(smash, check_output, name):
    model, x = MODELS[name]().eval(), torch.randn(3, 5, 32)
    report = smash(torch.jit.script(model), "-a", EXACT, "--strict")
    assert all(weight["algorithm"] for weight in report["weights"] if len(weight["shape"]) > 1)
    check_output(model(x), x)


def product(x, weight):
    return x @ weight.T


class Forking(Branching):
    def forward(self, x):
        futures = [torch.jit.fork(self.a, x), torch.jit.fork(product, x, self.b.weight)]
        return futures[0].wait() + futures[1].wait()


@pytest.mark.parametrize("form", SCRIPT_FORMS)
def test_forks(smash, check_output, form):
    model, x = Forking(), torch.randn(3, 32)
    report = smash(capture(model, form, x), "-a", EXACT, "--strict")
    assert [weight["format"] for weight in report["weights"]].count("q8_0") == 2
    check_output(model(x), x)


class Writing(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(64, 64) for _ in range(4))
        self.register_buffer("row", self.c.weight.data[0])
        self.register_buffer("codes", torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8))

    def forward(self, x):
        self.a.weight.data.mul_(0.5)
        self.b.weight.diagonal().fill_(1)
        self.row.fill_(1)
        return self.d(self.c(self.b(self.a(x))))


def test_weights_that_are_written_through_views_stay(smash):
    report = smash(capture(Writing(), "scripted"))
    assert [weight["name"] for weight in report["weights"] if weight["algorithm"]] == ["d.weight"]


def double_input(module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (2 * inputs[0],)


class Rich(nn.Module):
    labels: dict[str, int]

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.labels = {"cat": 3}
        self.register_forward_pre_hook(double_input)

    def forward(self, x):
        return self.layer(x)

    @torch.jit.export
    def describe(self, x: Tensor, scale: Tensor) -> dict[str, list[Tensor]]:
        return {"same": [x], "hidden": [x, self.layer(x) * scale]}


def test_all_else_in_the_archive_survives(check_output, cli, smash, tmp_path):
    model, x = Rich(), torch.randn(4, 64)
    smash(capture(model, "scripted"), "-a", EXACT, _extra_files={"a/notes.bin": b"\xff\0"})
    extra = {"a/notes.bin": ""}
    loaded = torch.jit.load(tmp_path / "out.pt", _extra_files=extra)
    assert extra == {"a/notes.bin": b"\xff\0"}
    assert (loaded.original_name, loaded.labels) == ("Rich", {"cat": 3})
    assert cosine(loaded(x), model(x)) > 0.9999
    assert cosine(loaded.layer(x), model.layer(x)) > 0.9999
    assert loaded.double().describe(x.double(), x)["hidden"][1].dtype == torch.double

    save_file({"x": x, "scale": torch.ones(4, 1)}, tmp_path / "data")
    command = ["eval", tmp_path / "in.pt", tmp_path / "out.pt", "--data", tmp_path / "data"]

    def divergence(output):
        result = cli.json(
            *command, "--method", "describe", "--select-output", output, "--class-axis", 1
        )
        return result["models"][1]["metrics"]["kl_divergence"]["value"]

    assert divergence("same.0") == 0 < divergence("hidden.1") < 1e-3
    assert "is no input" in cli.error(*command)
    assert "hooks" in cli.error("smash", tmp_path / "in.pt", "--dry-run", "-a", "compile")
    check_output(model(x), x)
    cli.json("export", tmp_path / "out.pt", "-o", tmp_path / "float.pt", "--to", "float")
    assert cosine(torch.jit.load(tmp_path / "float.pt").layer.weight, model.layer.weight) > 0.9999


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 64), nn.Linear(64, 32)

    def forward(self, ids: Tensor, mask: Tensor) -> dict[str, Tensor | list[Tensor]]:
        hidden = self.table(ids) * mask[..., None]
        return {"logits": self.head(hidden), "more": [hidden.double(), ids, mask]}

    @torch.jit.export
    def pair(self, ids: Tensor, mask: Tensor) -> tuple[Tensor | None, Tensor]:
        return None, self.head(self.table(ids[mask]))


def test_inputs_and_outputs_keep_their_structure_and_types(cli, smash, tmp_path):
    model, ids, mask = Tagger(), torch.randint(50, (4, 6)), torch.ones(4, 6, dtype=torch.bool)
    mask[:, 4:] = False
    save_file({"ids": ids, "mask": mask}, tmp_path / "data")
    data = ["--data", tmp_path / "data"]
    smash(capture(model, "scripted"), "-a", f"{EXACT},include=head", *data)
    loaded = torch.jit.load(tmp_path / "out.pt")
    torch.testing.assert_close(loaded(ids, mask), model(ids, mask), rtol=0, atol=0.05)
    torch.testing.assert_close(loaded.pair(ids, mask), model.pair(ids, mask), rtol=0, atol=0.05)

    def error(*selection):
        files = [tmp_path / "in.pt", tmp_path / "out.pt"]
        result = cli.json("eval", *files, *data, "--metrics", "mse", *selection)
        return result["models"][1]["metrics"]["mse"]["value"]

    assert error("--select-output", "more.0") == 0 < error() < 1e-4
    assert 0 < error("--method", "pair") < 1e-4


def test_python_runs_the_runtime_flavor_after_loading_our_library(bin_dir, smash, tmp_path):
    model, ids = Tied(), torch.randint(512, (2, 9))
    smash(capture(model, "traced", ids), "--flavor", "runtime")
    torch.save(ids, tmp_path / "data")
    program = """
import sys, torch
torch.ops.load_library(sys.argv[1])
model = torch.jit.load("out.pt")
torch.save([model(torch.load("data")).detach() for _ in range(4)], "result")
"""
    library = bin_dir.parent / "lib" / "libtorchsmash_runtime.so"
    # Its PyTorch must be the version that the library was built against.
    python = os.environ.get("TORCHSMASH_PYTHON", sys.executable)
    subprocess.run([python, "-c", program, library], cwd=tmp_path, check=True)
    assert all(cosine(y, model(ids)) > 0.999 for y in torch.load(tmp_path / "result"))


def test_a_models_own_ops_need_their_library(bin_dir, cli, tmp_path):
    library = bin_dir.parent / "lib" / "libown_op.so"
    torch.library.define("own::twice", "(Tensor x) -> Tensor")
    torch.library.impl("own::twice", "cpu", lambda x: 2 * x)

    class Own(nn.Linear):
        def forward(self, x):
            return torch.ops.own.twice(x @ self.weight.T)

    torch.jit.trace(Own(64, 64), torch.ones(1, 64)).save(tmp_path / "in.pt")
    command = ["smash", tmp_path / "in.pt", "-o", tmp_path / "out.pt"]
    refusal = cli.error(*command)
    assert "own::twice" in refusal and "--load-library" in refusal
    assert "cannot load the library" in cli.error(*command, "--load-library", tmp_path / "absent")
    assert cli.json(*command, "--load-library", library)["format"] == "q8_0"


def ones(count: int):
    return torch.ones(count, 1, device="cpu")


class Placing(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + ones(x.size(0))


@pytest.mark.parametrize("form", SCRIPT_FORMS)
def test_a_file_from_a_gpu(cli, check_output, tmp_path, form):
    model, x = Placing(64, 64), torch.randn(2, 64)
    capture(model, form, x).save(tmp_path / "cpu.pt")
    # What a GPU changes is the place of each storage, and the devices in the code.
    with (
        zipfile.ZipFile(tmp_path / "cpu.pt") as cpu,
        zipfile.ZipFile(tmp_path / "in.pt", "w") as gpu,
    ):
        for name in cpu.namelist():
            content = cpu.read(name)
            if name.endswith((".py", ".pkl")):
                content = content.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:0")
                content = content.replace(b'"cpu"', b'"cuda:0"')
            gpu.writestr(name, content)
    report = cli.json("smash", tmp_path / "in.pt", "-o", tmp_path / "out.pt", "-a", EXACT)
    assert "names a GPU" in report["warnings"][0]
    check_output(model(x), x)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(64)])
def test_a_trace_in_training_mode_gets_a_warning(smash, layer):
    model, x = nn.Sequential(nn.Linear(64, 64), layer), torch.randn(4, 64)
    assert "training mode" in smash(torch.jit.trace(model, x, check_trace=False))["warnings"][0]
    assert "training mode" in smash(torch.jit.script(model))["warnings"][0]
    assert len(smash(capture(model, "traced", x))["warnings"]) == 1


def test_a_newer_format_asks_for_an_upgrade(cli, smash, tmp_path):
    smash(capture(nn.Linear(64, 64), "scripted"))
    with (
        zipfile.ZipFile(tmp_path / "out.pt") as current,
        zipfile.ZipFile(tmp_path / "newer.pt", "w") as newer,
    ):
        for name in current.namelist():
            newer.writestr(name, current.read(name).replace(b'"version":1', b'"version":2'))
    refusal = cli.error("inspect", tmp_path / "newer.pt")
    assert "format version 2" in refusal and "upgrade" in refusal
