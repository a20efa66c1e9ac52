"""What is particular to .pt2 programs. It needs no TorchScript, and so runs on any PyTorch."""

import json
import subprocess
import zipfile

import pytest
import torch
from model_files import EXACT, PROGRAM_FORMS, Exported, capture, cosine, export, load_stock
from safetensors.torch import load_file, save_file
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim
from torch.export.pt2_archive._package import load_pt2, package_pt2

pytestmark = pytest.mark.usefixtures("seeded_without_gradients")


@pytest.fixture
def run(bin_dir, tmp_path):
    """Runs a file in C++, and returns its outputs by their paths, or else the error."""

    def call(name, *inputs):
        save_file({f"input.{i}": x for i, x in enumerate(inputs)}, tmp_path / "data")
        command = [bin_dir / "run_script", name, "data", "result"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return result.stderr if result.returncode else load_file(tmp_path / "result")

    return call


def edit_archive(source, target, edit):
    """Copies an archive, whose records `edit` changes as a dict."""
    with zipfile.ZipFile(source) as archive:
        records = {name.split("/", 1)[1]: archive.read(name) for name in archive.namelist()}
    edit(records)
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in records.items():
            archive.writestr(f"top/{name}", content)
    return records


class Flow(nn.Module):
    """Each higher-order op, around a layer of its own."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(7))

    def forward(self, x):
        a, b, c, d, e, f, g = self.layers
        with torch.enable_grad():
            first = a(x)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            narrow = b(x)
        branch = torch.cond(x.sum() > 0, lambda y: c(y), lambda y: d(y), (x,))
        start = (torch.zeros((), dtype=torch.long), x)
        _, looped = torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, e(y)), start)
        mapped = map_rows(lambda row: f(row), x)
        last, steps = scan(lambda h, row: (g(h) + row, h * 2), x[0].clone(), x)
        return first.detach(), narrow, branch, looped, mapped, last, steps


def test_higher_order_ops_run_and_compress(run, smash, tmp_path):
    model = Flow().eval().requires_grad_(False)
    program = torch.export.export(model, (torch.randn(4, 32),))
    report = smash(Exported(program), "-a", EXACT)
    assert [weight["format"] for weight in report["weights"]].count("q8_0") == 7
    stock = load_stock(tmp_path / "out.pt")
    for x in (torch.rand(4, 32), -torch.rand(4, 32)):
        exact, packed = run("in.pt", x), run("out.pt", x)
        for i, (expected, decoded) in enumerate(zip(program.module()(x), stock(x), strict=True)):
            torch.testing.assert_close(exact[f"output.{i}"], expected)
            assert cosine(decoded, expected) > 0.999
            assert cosine(packed[f"output.{i}"], decoded) > 0.9999


class Arithmetic(nn.Module):
    def forward(self, x, codes):
        n = x.size(0)
        kept = x[x > 0]
        return {
            "scaled": codes * 2.5,
            "floored": x.new_ones(2) * ((-n) // 2) + (-n) % 3,
            "ratio": x / (n / 4) + torch.sym_max(n, 6),
            "masked": x.masked_fill(x < 0, -torch.inf)[1:],
            "kept": [kept.sum(), torch.ones(kept.size(0) + 1)],
            "picked": x[torch.arange(n) % 2, :, None].split(2, 1)[1],
        }


@pytest.mark.parametrize("form", PROGRAM_FORMS)
def test_sizes_and_numbers_mean_what_they_do_in_python(run, tmp_path, form):
    def inputs(n):
        return torch.randn(n, 4), torch.randint(9, (n,), dtype=torch.int8)

    capture(Arithmetic(), form, *inputs(5)).save(tmp_path / "in.pt")
    x, codes = inputs(7)
    ours, expected = run("in.pt", x, codes), Arithmetic()(x, codes)
    expected |= {f"kept.{i}": item for i, item in enumerate(expected.pop("kept"))}
    for path, values in expected.items():
        torch.testing.assert_close(ours[f"output.{path}"], values)


class Even(nn.Module):
    def forward(self, x, y):
        return x + (y.sum() if y.size(1) % 3 == 0 else 0)


def test_inputs_are_checked_as_pytorch_checks_them(run, tmp_path):
    half = Dim("half", min=3, max=8)
    sizes = {"x": {1: 2 * half}, "y": {1: Dim.AUTO, 2: half + 1}}
    program = torch.export.export(
        Even(), (torch.ones(2, 8), torch.ones(2, 6, 5)), dynamic_shapes=sizes
    )
    Exported(program).save(tmp_path / "in.pt")
    cases = {
        ((2, 12), (2, 9, 7)): None,
        ((3, 8), (3, 6, 5)): "'x' has the shape [3, 8], and along axis 0 the export allows only 2;"
        " for other sizes, pass torch.export.export dynamic_shapes={'x': {0: ",
        ((2, 9), (2, 6, 5)): "only sizes such as 10 and 12",
        ((2, 4), (2, 6, 3)): "at least 6",
        ((2, 18), (2, 6, 10)): "at most 16",
        (
            (2, 8),
            (2, 6, 6),
        ): "[2, 6, 6], and along axis 2 the export allows only 5",
        ((2, 8), (2, 7, 5)): "does not hold for the input 'y' of shape [2, 7, 5]",
    }
    for shapes, refusal in cases.items():
        inputs = [torch.randn(shape) for shape in shapes]
        result = run("in.pt", *inputs)
        if refusal is None:
            torch.testing.assert_close(result["output"], Even()(*inputs))
        else:
            assert refusal in result
    assert "'x' has the dtype Double" in run(
        "in.pt", torch.ones(2, 8).double(), torch.ones(2, 6, 5)
    )
    assert "'y' is missing" in run("in.pt", torch.ones(2, 8))


def test_a_guard_that_cannot_be_checked_allows_only_the_example(cli, run, tmp_path):
    def add_guard(records):
        program = json.loads(records["models/model.json"])
        program["guards_code"].append("math.cos(L['input'].size()[0]) < 2")
        records["models/model.json"] = json.dumps(program)

    capture(nn.Linear(4, 4), "exported", torch.ones(3, 4)).save(tmp_path / "plain.pt")
    edit_archive(tmp_path / "plain.pt", tmp_path / "in.pt", add_guard)
    assert run("in.pt", torch.ones(3, 4))["output"].shape == (3, 4)
    assert "cannot check its condition math.cos" in run("in.pt", torch.ones(5, 4))
    assert "only the example's sizes" in cli.run("inspect", tmp_path / "in.pt").stderr


@pytest.mark.parametrize("batch", [[], ["--batch-size", 3], ["--batch-size", 9]])
def test_a_fixed_batch_size_is_fitted(cli, smash, tmp_path, batch):
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8)).eval()
    x = torch.randn(203, 32)
    save_file({"input": x}, tmp_path / "data")
    data = ["--data", tmp_path / "data", *batch]
    program = Exported(torch.export.export(model, (x[:4].clone(),)))
    assert smash(program, "-a", "gptq:activations=float", "--strict", *data)["format"]
    stock = load_stock(tmp_path / "out.pt")
    outputs = torch.cat([stock(rows) for rows in torch.cat([x, x[:1]]).split(4)])[:-1]
    result = cli.json("eval", tmp_path / "in.pt", tmp_path / "out.pt", *data, "--metrics", "mse")
    expected = (outputs - model(x)).square().mean().item()
    assert result["models"][1]["metrics"]["mse"]["value"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "algorithms",
    [
        "rtn:bits=3,symmetric=false,group_size=20",
        "rtn:codebook=nf4",
        "hadamard rtn:codebook=trellis,bits=5",
        "hqq",
        "half",
        "magnitude:pattern=2:4 rtn:bits=5",
        "magnitude:sparsity=0.8 rtn:bits=4",
        "magnitude:sparsity=0.8 half",
        "hadamard rtn:bits=6",
    ],
)
def test_each_format_decodes_in_stock_ops(cli, run, smash, tmp_path, algorithms):
    model = nn.Sequential(nn.Conv2d(32, 64, 3), nn.Flatten(), nn.Linear(256, 40))
    model, x = model.to(memory_format=torch.channels_last), torch.randn(2, 32, 4, 4)
    flags = [part for algorithm in algorithms.split() for part in ("-a", algorithm)]
    smash(Exported(torch.export.export(model.eval(), (x,))), *flags)
    cli.json("export", tmp_path / "out.pt", "-o", tmp_path / "float.pt", "--to", "float")
    with open(tmp_path / "out.pt", "rb") as file:
        program = torch.export.load(file)
    torch.testing.assert_close(program.module()(x), run("float.pt", x)["output"])
    torch.testing.assert_close(program.module()(x), load_stock(tmp_path / "float.pt")(x))
    assert_recorded_shapes_hold(program, x)


def assert_recorded_shapes_hold(program, *inputs):
    class Checking(torch.fx.Interpreter):
        def run_node(self, node):
            result, recorded = super().run_node(node), node.meta.get("val")
            if isinstance(result, torch.Tensor) and node.op == "call_function":
                assert (result.shape, result.dtype) == (recorded.shape, recorded.dtype), node.name
            return result

    Checking(program.module()).run(*inputs)


def test_a_depthwise_convolution_loses_channels(smash, tmp_path):
    layers = [nn.Conv2d(3, 32, 1), nn.Conv2d(32, 32, 3, groups=32), nn.ReLU(), nn.Conv2d(32, 4, 1)]
    model, x = nn.Sequential(*layers).eval(), torch.randn(8, 3, 8, 8)
    save_file({"input": x}, tmp_path / "data")
    options = ["-a", "structured:sparsity=0.5,repair=false", "--data", tmp_path / "data"]
    smash(Exported(torch.export.export(model, (x,))), *options)
    with open(tmp_path / "out.pt", "rb") as file:
        small = torch.export.load(file)
    stays = torch.isin(model[1].bias, small.state_dict["1.bias"])
    assert stays.sum() == 16
    model[3].weight[:, ~stays] = 0
    torch.testing.assert_close(small.module()(x), model(x))
    assert_recorded_shapes_hold(small, x)


@pytest.mark.parametrize("form", PROGRAM_FORMS)
def test_computed_weights_are_folded_and_compressed(smash, check_output, form):
    from torch.nn.utils import parametrizations

    model = nn.Sequential(
        parametrizations.weight_norm(nn.Conv1d(32, 32, 3)),
        parametrizations.spectral_norm(nn.Linear(32, 32)),
    )
    x = torch.randn(2, 32, 34)
    report = smash(capture(model, form, x), "-a", EXACT)
    assert [w["format"] for w in report["weights"] if len(w["shape"]) > 1] == ["q8_0"] * 2
    check_output(model(x), x)


def test_all_else_in_the_archive_survives(cli, tmp_path):
    def add_unknowns(records):
        program = json.loads(records["models/model.json"])
        program["later"] = program["graph_module"]["graph"]["nodes"][0]["later"] = [1, 2**63 - 1]
        records["models/model.json"] = json.dumps(program)
        records["data/later/blob"] = b"\xff\0" * 999

    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    capture(model, "exported", x).save(tmp_path / "plain.pt2", _extra_files={"notes": "é"})
    before = edit_archive(tmp_path / "plain.pt2", tmp_path / "in.pt2", add_unknowns)
    cli.json("smash", tmp_path / "in.pt2", "-o", tmp_path / "out.pt2")
    cli.json("smash", tmp_path / "in.pt2", "-o", tmp_path / "out.pt2")
    assert "--force" in cli.error("smash", tmp_path / "out.pt2", "-o", tmp_path / "in.pt2")
    after = edit_archive(tmp_path / "out.pt2", tmp_path / "copy.pt2", lambda _: None)
    for name in ("data/later/blob", "extra/notes", "data/sample_inputs/model.pt"):
        assert after[name] == before[name]
    program, original = (json.loads(records["models/model.json"]) for records in (after, before))
    assert program["later"] == original["later"]
    assert (
        program["graph_module"]["graph"]["nodes"][-1]
        == original["graph_module"]["graph"]["nodes"][0]
    )


class Part(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.shared, self.own = shared, nn.Linear(256, 8)

    def forward(self, x):
        return self.own(self.shared(x))


def test_several_programs_share_their_weights(cli, tmp_path):
    shared, x = nn.Linear(256, 256), torch.randn(4, 256)
    parts = {"encode": Part(shared).eval(), "decode": Part(shared).eval()}
    programs = {name: export(part, x) for name, part in parts.items()}
    package_pt2(str(tmp_path / "in.pt2"), exported_programs=programs)
    report = cli.json("smash", tmp_path / "in.pt2", "-o", tmp_path / "out.pt2", "-a", EXACT)
    assert sum(weight["format"] == "q8_0" for weight in report["weights"]) == 3
    assert report["file_bytes"] < 0.18 * report["original_file_bytes"]
    for name, program in load_pt2(str(tmp_path / "out.pt2")).exported_programs.items():
        assert 0.999 < cosine(program.module()(x), parts[name](x)) < 1
    save_file({"x": x}, tmp_path / "data")
    command = ["eval", tmp_path / "in.pt2", tmp_path / "out.pt2", "--data", tmp_path / "data"]
    assert "decode, encode" in cli.error(*command)
    assert cli.json(*command, "--method", "encode")["models"][1]["metrics"]["sqnr"]["value"] > 30


def test_tensors_of_one_name_in_two_programs_are_not_tied(cli, tmp_path):
    x = torch.randn(2, 64)
    programs = {name: torch.export.export(nn.Linear(64, 64), (x,)) for name in ("model", "other")}
    package_pt2(str(tmp_path / "in.pt2"), exported_programs=programs)
    weights = cli.json("inspect", tmp_path / "in.pt2")["weights"]
    assert [weight["tied"] for weight in weights] == [[]] * 4


def replacing(record, old, new):
    def edit(records):
        assert old in records[record]
        records[record] = records[record].replace(old, new)

    return edit


INDEX, PROGRAM = "data/weights/model_weights_config.json", "models/model.json"
LINEAR = b"torch.ops.aten.linear.default"
REFUSALS = {
    "AOTInductor package": lambda records: records.update({"data/aotinductor/model/a.so": b"x"}),
    "old layout": lambda records: records.update({"data/weights/model.pt": records.pop(INDEX)}),
    '"weight" is empty': lambda records: records.update({"data/weights/weight_0": b""}),
    '"weight" is out of range': lambda records: records.update({"data/weights/weight_0": b"1234"}),
    "is pickled": replacing(INDEX, b'"use_pickle": false', b'"use_pickle": true'),
    "unknown op aten::later.default": replacing(PROGRAM, LINEAR, b"torch.ops.aten.later.default"),
    "--load-library": replacing(PROGRAM, LINEAR, b"torch.ops.own.op.default"),
    "aten::from_file, which touches": replacing(
        PROGRAM, LINEAR, b"torch.ops.aten.from_file.default"
    ),
    'higher-order op "with_effects"': replacing(
        PROGRAM, LINEAR, b"torch.ops.higher_order.with_effects"
    ),
    'Python function "os.system"': replacing(PROGRAM, LINEAR, b"os.system"),
    "schema has version 9": replacing(PROGRAM, b'"major": 8', b'"major": 9'),
    "upgrade it": lambda records: records.update({"torchsmash/manifest.json": b'{"version": 2}'}),
}


def test_what_cannot_run_is_refused_by_name(cli, tmp_path):
    capture(nn.Linear(4, 4), "exported", torch.ones(3, 4)).save(tmp_path / "plain.pt2")
    for refusal, edit in REFUSALS.items():
        edit_archive(tmp_path / "plain.pt2", tmp_path / "in.pt2", edit)
        assert refusal in cli.error("inspect", tmp_path / "in.pt2")
    with zipfile.ZipFile(tmp_path / "in.pt2", "w") as oldest:
        oldest.writestr("serialized_exported_program.json", "{}")
    assert "old .pt2 layout" in cli.error("inspect", tmp_path / "in.pt2")
    runtime = ["-o", tmp_path / "out.pt2", "--flavor", "runtime"]
    assert "one form" in cli.error("smash", tmp_path / "plain.pt2", *runtime)


def test_an_export_in_training_mode_gets_a_warning(smash):
    model = nn.Sequential(nn.Linear(64, 64), nn.Dropout())
    report = smash(Exported(export(model, torch.randn(4, 64))))
    assert "exported in training mode" in report["warnings"][0]


def test_the_example_runs_a_compressed_program(bin_dir, smash, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 32, 16, 16), nn.Flatten(), nn.Linear(32 * 196, 10))
    model[2].bias[7] = 100
    smash(Exported(torch.export.export(model.eval(), (torch.rand(1, 3, 224, 224),))))
    printed = subprocess.check_output([bin_dir / "run_program", tmp_path / "out.pt"], text=True)
    assert printed == "class 7 of 10\n"
