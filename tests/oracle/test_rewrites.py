"""Channel pruning, low rank, distillation and the step cache on files, in stock PyTorch."""

import copy
import subprocess
from typing import Optional

import pytest
import torch
from model_files import capture, load_stock
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(deprecated|Tracer|not supported in)"),
    pytest.mark.usefixtures("seeded_without_gradients"),
]


@pytest.fixture
def command(tmp_path):
    """The arguments that smash a script, on samples if there are any."""

    def make(script, algorithms, samples=None):
        script.save(tmp_path / "in.pt")
        flags = [part for algorithm in algorithms.split() for part in ("-a", algorithm)]
        if samples is not None:
            save_file({"input": samples}, tmp_path / "data")
            flags += ["--data", tmp_path / "data", "--batch-size", 8]
        return ["smash", tmp_path / "in.pt", "-o", tmp_path / "out.pt", *flags]

    return make


@pytest.fixture
def smash(cli, command, tmp_path):
    def run(*arguments):
        report = cli.json(*command(*arguments))
        return load_stock(tmp_path / "out.pt"), report

    return run


class Branches(nn.Module):
    """A residual, a gate, a concatenation, a transposed convolution and a flattening."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16)
        self.inner, self.back = nn.Conv2d(16, 24, 3, padding=1), nn.Conv2d(24, 16, 1)
        self.squeeze, self.excite = nn.Linear(16, 8), nn.Linear(8, 16)
        self.side = nn.Conv2d(3, 12, 1)
        self.up, self.slope = nn.ConvTranspose2d(28, 20, 2, stride=2), nn.PReLU(20)
        self.head = nn.Linear(20 * 4, 10)
        for tensor in (
            self.norm.running_mean,
            self.norm.running_var,
            self.norm.bias,
            self.slope.weight,
        ):
            tensor.data.uniform_(0.5, 1.5)

    def forward(self, x):
        h = self.norm(self.stem(x)).relu_()
        h = h + self.back(functional.gelu(self.inner(h)))
        h = h * self.excite(self.squeeze(h.mean((2, 3))).relu()).sigmoid()[:, :, None, None]
        h = self.slope(self.up(functional.max_pool2d(torch.cat([self.side(x), h], 1), 2)))
        h = functional.adaptive_avg_pool2d(h, 2)
        return self.head(h.view(h.size(0), -1))


def masked_like(model, small):
    """Zeroes what makes the channels that `small` lacks, which it tells by their biases."""
    masked, biases = copy.deepcopy(model), dict(small.named_parameters())
    for name, layer in masked.named_children():
        if name != "slope":
            gone = ~torch.isin(layer.bias, biases[f"{name}.bias"])
            assert gone.sum() == (0 if name == "head" else len(gone) // 2), name
            layer.weight.movedim(1 if name == "up" else 0, 0)[gone] = 0
            layer.bias[gone] = 0
    return masked


@pytest.mark.parametrize("importance", ["magnitude", "taylor"])
@pytest.mark.parametrize("form", ["traced", "scripted", "exported"])
def test_pruned_channels_equal_masked_ones(smash, importance, form):
    model, x = Branches().eval(), torch.randn(16, 3, 8, 8)
    script = capture(model, form, x)
    options = f"sparsity=0.5,multiple=1,repair=false,importance={importance}"
    small, report = smash(script, f"structured:{options}", x)
    assert all(warning.startswith("the loss is") for warning in report["warnings"])
    other = torch.randn(3, 3, 12, 12)
    torch.testing.assert_close(small(other), masked_like(model, small)(other))


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_fused_encoder_layer_loses_neurons(smash, is_traced):
    model = nn.Sequential(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)).eval()
    x = torch.randn(32, 5, 32)
    script = torch.jit.trace(model, x) if is_traced else torch.jit.script(model)
    repaired, _ = smash(script, "structured:sparsity=0.5", x)
    small, report = smash(script, "structured:sparsity=0.5,repair=false", x)
    assert all(warning.startswith("the loss is") for warning in report["warnings"])
    assert "target_modules" not in str([weight.get("skipped") for weight in report["weights"]])
    slimming = report["slimming"]
    assert slimming["macs_before"] - slimming["macs_after"] == 8 * 5 * 2 * 32 * 32
    assert error_of(repaired(x), model(x)) < error_of(small(x), model(x))
    stays = torch.isin(model[0].linear1.bias, small.state_dict()["0.linear1.bias"])
    model[0].linear2.weight[:, ~stays] = 0
    torch.testing.assert_close(small(x), model(x))


def test_grouped_convolutions_keep_their_channels(smash):
    layers = [
        nn.Conv2d(3, 16, 1),
        nn.Conv2d(16, 16, 3, groups=4),
        nn.Conv2d(16, 8, 1),
        nn.Conv2d(8, 4, 1),
    ]
    x = torch.randn(8, 3, 8, 8)
    small, report = smash(torch.jit.trace(nn.Sequential(*layers), x), "structured", x)
    assert [len(weight) for weight in small.parameters()][::2] == [16, 16, 6, 4]
    assert "'0' and 1 more: they pass a grouped convolution" in report["warnings"][0]


def error_of(output, expected):
    return (output.float() - expected).norm() / expected.norm()


def test_distill_does_not_take_a_regressor_for_a_classifier(smash):
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 2)).eval()
    script, x, unseen = torch.jit.script(model), torch.randn(512, 32), torch.randn(256, 32)
    rounded, _ = smash(script, "rtn:bits=3", x)
    trained, report = smash(script, "rtn:bits=3 distill:steps=256", x)
    assert report["recovery"]["distance"] == "error"
    assert error_of(trained(unseen), model(unseen)) < error_of(rounded(unseen), model(unseen))


def test_distill_learns_in_f16_from_large_outputs(smash):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 256)).eval()
    model[2].weight.mul_(256)
    recipe = "rtn:bits=4,activations=float distill:steps=24,train=adapters,rank=8"
    _, report = smash(torch.jit.script(model.half()), recipe, torch.randn(32, 512, 32).half())
    assert report["recovery"]["after"] < 0.9 * report["recovery"]["before"]


@pytest.mark.parametrize(
    "algorithms",
    [
        "low_rank:include=inner",
        "hadamard rtn:bits=3,activations=float low_rank:rank=2",
        "compile structured rtn:bits=3,activations=float distill:steps=20,rank=2",
    ],
)
@pytest.mark.parametrize("form", ["traced", "exported"])
def test_factors_run_alike_in_stock_pytorch_and_packed(smash, bin_dir, tmp_path, algorithms, form):
    model, x = Branches().eval(), torch.randn(64, 3, 8, 8)
    small, report = smash(capture(model, form, x), algorithms, x)
    assert "rank" in next(w for w in report["weights"] if w["name"] == "inner.weight")["format"]
    files = [tmp_path / name for name in ("out.pt", "data", "result")]
    subprocess.run([bin_dir / "run_script", *files], check=True)
    torch.testing.assert_close(load_file(files[2])["output"], small(x), rtol=1e-3, atol=1e-5)
    assert (small(x) - model(x)).norm() < 0.2 * model(x).norm()


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32))
        self.second = nn.Conv2d(32, 32, 3, padding=1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        h = self.second(self.first(x))
        return h.tanh(), h.cos()


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = nn.Conv2d(3, 32, 1), nn.Conv2d(64, 3, 1)
        self.down = nn.Sequential(nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32))
        self.core = nn.Sequential(Deep())

    def deep(self, skip: Tensor) -> Tensor:
        return self.core(self.down(skip).relu_())[0]

    def finish(self, skip: Tensor, deep: Tensor, step: Tensor) -> Tensor:
        deep += step
        return self.leave(torch.cat([skip, deep], 1))

    def forward(self, x: Tensor, step: Tensor) -> Tensor:
        skip = self.enter(x)
        return self.finish(skip, self.deep(skip), step)


def convolutions_in(call, *inputs):
    with torch.profiler.profile() as profile:
        call(*inputs)
    return sum(event.name == "aten::_convolution" for event in profile.events())


@pytest.mark.parametrize("more", ["", "compile", "half"])
@pytest.mark.parametrize("is_traced", [True, False])
def test_a_step_cache_reuses_blocks_and_skips_what_feeds_them(smash, is_traced, more):
    model, steps = UNet().eval().half().float(), torch.arange(7.0)
    xs = torch.randn(7, 2, 3, 4, 4)
    script = torch.jit.trace(model, (xs[0], steps[0])) if is_traced else torch.jit.script(model)
    cached, _ = smash(script, f"step_cache:include=core.0 {more}")
    for i, (x, step) in enumerate(zip(xs, steps, strict=True)):
        old = model.deep(model.enter(xs[i - i % 3]))
        torch.testing.assert_close(cached(x, step), model.finish(model.enter(x), old, step))

    cached.reset_step_cache()
    torch.testing.assert_close(cached(xs[1], steps[1]), model(xs[1], steps[1]))
    torch.testing.assert_close(cached(xs[2, :1], steps[2]), model(xs[2, :1], steps[2]))
    cached.set_step_cache_interval(2)
    assert [convolutions_in(cached, xs[0], steps[0]) for _ in range(3)] == [5, 2, 5]


class Up(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, h: Tensor, skips: list[Tensor]) -> Tensor:
        return self.layer(h.relu_() + skips.pop())


class Popping(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.inner, self.outer, self.unused = nn.Linear(8, 8), Up(), Up(), Up()

    def forward(self, x: Tensor, extra: Optional[Tensor]) -> Tensor:  # noqa: UP045
        h = self.down(x if extra is None else x + extra)
        skips = [h, h.sin()]
        return self.outer(self.inner(h, skips), skips)


def test_a_cached_block_still_changes_its_arguments(cli, command, smash):
    model, x = Popping().eval(), torch.randn(1, 8)
    cached, _ = smash(torch.jit.script(model), "step_cache:include=inner,interval=9")
    for extra in (None, torch.randn(1, 8), torch.randn(4, 8)):
        for _ in range(2):
            torch.testing.assert_close(cached(x, extra), model(x, extra))
    both = command(torch.jit.script(model), "step_cache:include=inner,include=unused")
    assert '"unused": the method calls no such block' in cli.error(*both)


def test_a_step_cache_says_which_blocks_it_needs(cli, command):
    script = torch.jit.script(UNet().eval())
    assert "step_cache:include=" in cli.error(*command(script, "step_cache"))
    assert 'mean "core.0"' in cli.error(*command(script, "step_cache:include=cor.0"))
    frozen = torch.jit.freeze(script)
    assert "before freezing" in cli.error(*command(frozen, "step_cache:include=core"))
