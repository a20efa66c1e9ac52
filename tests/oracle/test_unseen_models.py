"""The default on kinds of models that it was not built on, scored by PyTorch on fresh inputs."""

import math

import pytest
import torch
from model_files import capture, load_stock
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations, prune

pytestmark = pytest.mark.usefixtures("seeded_without_gradients")


def sqnr(changed, original):
    return 20 * (original.norm() / (changed - original).norm()).log10().item()


@pytest.fixture(params=["traced", "exported"])
def form(request):
    return request.param


@pytest.fixture
def smash(cli, tmp_path, form):
    def run(net, *inputs, words=(), calibrates=False, freeze=False):
        """Returns the report by weight, the file's share of the original's size, and the model."""
        example = [x[: 1 if form == "traced" else 2].clone() for x in inputs]
        own_form = "frozen" if freeze and form == "traced" else form
        capture(net, own_form, *example).save(tmp_path / "in.pt")
        save_file({f"input.{i}": x for i, x in enumerate(inputs)}, tmp_path / "data")
        data = ["--data", tmp_path / "data"] if calibrates else []
        report = cli.json("smash", tmp_path / "in.pt", "-o", tmp_path / "out.pt", *data, *words)
        weights = {weight["name"]: weight for weight in report["weights"]}
        share = report["bytes"] / report["original_bytes"]
        return weights, share, load_stock(tmp_path / "out.pt")

    return run


class Spectrum(nn.Module):
    def __init__(self):
        super().__init__()
        bins = torch.linspace(0, 33, 129)[:, None]
        self.register_buffer("bank", (1 - (bins - torch.arange(1, 33)).abs()).clamp_min(0))
        self.first, self.second = nn.Linear(32, 64), nn.Linear(64, 64)

    def forward(self, sound):
        return self.second(self.first((torch.fft.rfft(sound).abs() @ self.bank).log()).relu())


@pytest.mark.parametrize("freeze", [False, True])
def test_a_filter_bank_stays_exact_and_a_spectrum_in_floats(smash, freeze):
    weights, _, _ = smash(Spectrum(), torch.randn(4, 256), freeze=freeze)
    by_size = {math.prod(weight["shape"]): weight for weight in weights.values()}
    assert by_size[129 * 32]["format"] == "f32"
    assert by_size[32 * 64]["kernel"].endswith("f32_w8")
    assert by_size[64 * 64]["kernel"].endswith("int8_w8")


def test_frozen_frequencies_stay_exact_under_a_named_algorithm(smash):
    class Angles(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rates", torch.logspace(0, -4, 64)[:, None])
            self.layer = nn.Linear(64, 64)

        def forward(self, steps):
            return self.layer((self.rates @ steps[:, None]).mT.sin())

    net, steps = Angles(), torch.arange(2000.0)[None]
    assert (
        sqnr(smash(net, steps, words=["-a", "rtn:bits=8"], freeze=True)[2](steps), net(steps)) > 35
    )


@pytest.mark.parametrize("calibrates", [False, True])
def test_raw_columns_of_very_different_sizes(smash, calibrates):
    sizes = torch.logspace(-3, 3, 30)
    net = nn.Sequential(nn.Linear(30, 128), nn.ReLU(), nn.Linear(128, 16))
    net[0].weight.div_(sizes)
    known, fresh = torch.randn(2, 128, 30) * sizes
    small = smash(net, known, calibrates=calibrates)[2]
    assert sqnr(small(fresh), net(fresh)) > (20 if calibrates else 35)


def test_drift_does_not_fit_one_token_to_another(smash):
    class Sorted(nn.Module):
        def __init__(self):
            super().__init__()
            self.score, self.layer = nn.Linear(64, 64), nn.Linear(64, 64)

        def forward(self, x):
            order = self.score(x).sum(2, keepdim=True).argsort(1).expand(-1, -1, 64)
            return torch.zeros_like(x).scatter(1, order, self.layer(x.gather(1, order)))

    net, (known, fresh) = Sorted(), torch.randn(2, 7, 200, 64)
    scores = [
        sqnr(smash(net, known, calibrates=True, words=["-a", algorithm])[2](fresh), net(fresh))
        for algorithm in ("gptq:drift=true", "gptq:drift=false")
    ]
    assert scores[0] > scores[1] - 0.5


def test_padding_is_not_calibrated_on(smash):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(64, 64)

        def forward(self, x, attention_mask):
            return self.layer(x) * attention_mask[..., None]

    net, x = Masked(), torch.randn(4, 50, 64)
    padded = torch.cat([x, (5 * torch.randn(64)).exp().expand(4, 30, 64)], 1)
    mask = torch.arange(80).lt(50).long().repeat(4, 1)
    outputs = [
        smash(net, *inputs, calibrates=True, words=["-a", "wanda"])[2](x, mask[:, :50])
        for inputs in ((x, mask[:, :50].clone()), (padded, mask))
    ]
    assert outputs[0].equal(outputs[1])


HIDERS = {
    "weight_norm": parametrizations.weight_norm,
    "hooked weight_norm": nn.utils.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("hider", HIDERS)
def test_a_weight_that_each_call_computes(smash, hider):
    layers = nn.Conv1d(64, 64, 3), nn.Linear(64, 64)
    net, x = nn.Sequential(*map(HIDERS[hider], layers)), torch.randn(2, 64, 66)
    _, share, small = smash(net, x)
    assert share < 0.35
    assert sqnr(small(x), net(x)) > 35


READERS = {
    "select": lambda x, stack: sum(nn.functional.linear(x, stack[i]) for i in range(4)),
    "unbind": lambda x, stack: sum(x @ matrix for matrix in stack.unbind()),
    "bmm": lambda x, stack: x.expand(4, -1, -1).bmm(stack.transpose(1, 2)).sum(0),
    "matmul": lambda x, stack: (x @ stack).sum(0),
    "einsum": lambda x, stack: torch.einsum("ti,eoi->to", x, stack),
    "index": lambda x, stack: stack[x[:, :4].argmax(1)].bmm(x[..., None])[..., 0],
}


@pytest.mark.parametrize("reader", READERS)
def test_experts_in_one_tensor(smash, reader, form):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.stack = nn.Parameter(torch.randn(4, 64, 64))

        def forward(self, x):
            return READERS[reader](x.flatten(0, 1), self.stack).view(x.shape)

    net, (known, fresh) = Experts(), torch.randn(2, 9, 64, 64)
    weights, share, small = smash(net, known, calibrates=True)
    assert share < 0.3
    assert sqnr(small(fresh), net(fresh)) > 20
    if form == "traced":
        assert (weights["stack.3"]["kernel"] == "dense") == (reader in ("einsum", "index"))


def test_the_summary_is_one_screen_and_verbose_lists_every_tensor(cli, smash, tmp_path):
    blocks = [nn.Sequential(nn.Conv2d(16 + i, 17 + i, 3), nn.BatchNorm2d(17 + i)) for i in range(9)]
    depthwise = nn.Conv2d(25, 25, 9, groups=25, padding=4)
    smash(nn.Sequential(*blocks, depthwise), torch.randn(16, 16, 24, 24))
    words = ["smash", tmp_path / "in.pt", "--dry-run", "--data", tmp_path / "data"]
    summary, table = cli.run(*words).stdout, cli.run(*words, "--verbose").stdout
    assert len(summary.splitlines()) <= 24
    assert "Loss: SQNR" in summary and "Dense fallbacks:" in summary
    assert "not a matrix" not in summary and "8.1.running_mean" in table
    assert "a depthwise weight is small and sensitive" in table


def test_a_static_convolution_is_smoothed_unless_it_has_groups(smash):
    net = nn.Sequential(nn.Conv2d(3, 64, 3), nn.Conv2d(64, 64, 3, groups=2), nn.Conv2d(64, 64, 3))
    weights, _, _ = smash(net, torch.randn(16, 3, 24, 24), calibrates=True)
    assert "smoothquant" not in weights["1.weight"]["algorithm"]
    assert "static_activations" in weights["1.weight"]["algorithm"]
    assert "smoothquant" in weights["2.weight"]["algorithm"]


def test_the_quality_check_rounds_as_large_batches_do(cli, tmp_path, form):
    net = nn.Sequential(nn.Linear(512, 256), nn.Linear(256, 128))
    x = torch.randn(40, 512).repeat(2, 1, 1)  # The held-out sample stands for both.
    capture(net, form, x).save(tmp_path / "in.pt")
    save_file({"input.0": x}, tmp_path / "data")
    data = ["--data", tmp_path / "data"]
    recipe = ["-a", "hadamard", "-a", "rtn:bits=6,group_size=row"]
    report = cli.json("smash", tmp_path / "in.pt", "-o", tmp_path / "out.pt", *data, *recipe)
    options = ["--metrics", "sqnr", "--batch-size", 2]
    measured = cli.json("eval", tmp_path / "in.pt", tmp_path / "out.pt", *data, *options)
    saved = measured["models"][1]["metrics"]["sqnr"]["value"]
    assert report["quality"]["outputs"][0]["sqnr"] == pytest.approx(saved, abs=2e-3)


def small_cnn():
    layers = [nn.Conv2d(3, 64, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(64, 128, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(128, 128, 3, groups=128), nn.Conv2d(128, 64, 1))


def test_a_calibrated_cnn_gets_static_activations(smash):
    net, x = small_cnn(), torch.randn(40, 3, 24, 24)
    weights, _, small = smash(net, x[:32], calibrates=True)
    for weight in (weights[f"{i}.weight"] for i in (0, 3, 6)):
        assert weight["format"].startswith("int6") and "/static8" in weight["kernel"]
    assert weights["5.weight"]["format"] == "f16"
    assert sqnr(small(x[32:]), net(x[32:])) > 25


class Residual(nn.Module):
    """With a `size`, a channel that is so many times the others passes only the skip connection."""

    def __init__(self, size):
        super().__init__()
        self.stem = nn.Conv2d(3, 128, 7, bias=False)
        self.inner, self.outer = (nn.Conv2d(128, 128, 1, bias=False) for _ in range(2))
        self.register_buffer("gains", torch.ones(128, 1, 1))
        if size:
            self.stem.weight[0] *= size
            self.gains[0] /= size
            self.inner.weight[:, 0] = self.outer.weight[0] = 0

    def forward(self, x):
        x = self.stem(x)
        return (self.outer(self.inner(x).relu()) + x) * self.gains


COARSE_STATIC = ["-a", "rtn:bits=5,group_size=row", "-a", "static_activations"]


@pytest.mark.parametrize(
    ("size", "recipe"), [(None, COARSE_STATIC), (30, COARSE_STATIC), (30, []), (1e-3, [])]
)
def test_skip_connections_are_int8_unless_that_loses_a_channel(cli, tmp_path, form, size, recipe):
    x = torch.randn(1, 3, 64, 64).repeat(2, 1, 1, 1)  # The held-out sample stands for both.
    files, data = [tmp_path / "in.pt", tmp_path / "out.pt"], ["--data", tmp_path / "data"]
    capture(Residual(size), form, x).save(files[0])
    save_file({"input.0": x}, tmp_path / "data")
    report = cli.json("smash", files[0], "-o", files[1], *data, *recipe)
    saved = cli.json("eval", *files, *data, "--metrics", "sqnr")["models"][1]["metrics"]["sqnr"]
    assert report["quality"]["outputs"][0]["sqnr"] == pytest.approx(saved["value"], abs=2e-3)
    assert saved["value"] > 24
    for weights in (report["weights"], cli.json("inspect", files[1])["weights"]):
        assert any(weight["format"].endswith("+skips") for weight in weights) == (size is None)


class WithFeatures(nn.Module):
    """Its first output is far more exact than its second."""

    def __init__(self):
        super().__init__()
        self.stem, self.branch = nn.Conv2d(3, 128, 1), nn.Conv2d(128, 128, 1)
        self.head = nn.Sequential(*(nn.Conv2d(128, 128, 1, bias=False) for _ in range(6)))

    def forward(self, x):
        x = self.stem(x)
        features = self.branch(x) * 0.01 + x
        return features, self.head(features)


def test_int8_skips_may_not_harm_an_output_that_is_not_the_worst(cli, tmp_path):
    x = torch.randn(8, 3, 32, 32)
    capture(WithFeatures(), "exported", x[:2].clone()).save(tmp_path / "in.pt")
    save_file({"input.0": x}, tmp_path / "data")
    data = ["--data", tmp_path / "data"]
    report = cli.json("smash", tmp_path / "in.pt", "-o", tmp_path / "out.pt", *data)
    assert report["quality"]["outputs"][0]["sqnr"] > 60


def test_constant_data_gives_no_static_ranges(smash):
    net = nn.Sequential(*(nn.Conv2d(inputs, 64, 3, padding=1) for inputs in (32, 64, 64)))
    weights, _, _ = smash(net, torch.zeros(32, 32, 12, 12), calibrates=True)
    assert all("/int8" in weights[f"{i}.weight"]["kernel"] for i in range(3))


def test_a_cnn_that_six_bits_harm_stays_static_with_seven(smash):
    layers = [nn.Conv2d(256, 256, 1, bias=False) for _ in range(2)]
    for layer in layers:  # A large weight in each row leaves few levels for the others.
        layer.weight.copy_(torch.randn(256, 256, 1, 1) / 64 + torch.eye(256)[..., None, None])
    net = nn.Sequential(nn.Conv2d(3, 256, 13), *layers)
    x = torch.randn(40, 3, 24, 24)
    weights, _, small = smash(net, x[:32], calibrates=True)
    for weight in (weights[f"{i}.weight"] for i in range(3)):
        assert weight["format"].startswith("int7") and "/static8" in weight["kernel"]
    assert sqnr(small(x[32:]), net(x[32:])) > 20


def test_a_layer_that_a_static_range_ruins_stays_dynamic(smash):
    net, x = small_cnn(), torch.randn(40, 3, 24, 24)
    x[9] *= 300
    weights, _, small = smash(net, x[:32], calibrates=True)
    assert "/int8" in weights["3.weight"]["kernel"]
    assert "dynamic activations" in weights["3.weight"]["safeguard"]
    assert sqnr(small(x[32:]), net(x[32:])) > 20


@pytest.mark.parametrize("freeze", [False, True])
def test_structured_slims_an_expansion_around_a_depthwise_convolution(smash, freeze):
    layers = nn.Conv2d(8, 64, 1), nn.Conv2d(64, 64, 3, groups=64), nn.Conv2d(64, 8, 1)
    layers[2].weight[:, ::2] = 0
    net, x = nn.Sequential(layers[0], nn.ReLU6(), *layers[1:]), torch.randn(4, 8, 9, 9)
    words = ["-a", "structured:sparsity=0.5,repair=false", "-a", "rtn:bits=8"]
    weights, _, small = smash(net, x, calibrates=True, words=words, freeze=freeze)
    (depthwise,) = [weight for weight in weights.values() if weight["shape"][1:] == [1, 3, 3]]
    assert depthwise["shape"][0] == 32 and depthwise["kernel"] != "dense"
    assert sqnr(small(x), net(x)) > 35


def test_a_parameter_that_nothing_reads_may_hold_nan(smash):
    net = nn.Sequential(nn.Linear(64, 64))
    net.unused = nn.Parameter(torch.full([64], torch.nan))
    assert smash(net, torch.randn(1, 64))[0]["0.weight"]["format"] == "q8_0"


@pytest.mark.parametrize("form", ["traced"])
def test_a_frozen_file_with_many_constants_numbers_them_all(cli, smash, tmp_path):
    net, x = nn.Sequential(*(nn.Linear(64, 64) for _ in range(50))), torch.randn(2, 64)
    weights, _, small = smash(net, x, freeze=True, words=["--exclude", "constant_9?"])
    names = {f"constant_{i}" for i in range(100)}
    assert set(weights) == names
    assert {
        weight["name"] for weight in cli.json("inspect", tmp_path / "out.pt")["weights"]
    } == names
    assert sum(weight["format"] == "q8_0" for weight in weights.values()) == 45
    assert sqnr(small(x), net(x)) > 35


def test_a_fill_value_is_no_signal(cli, smash, tmp_path):
    class Masking(nn.Linear):
        def forward(self, x):
            return super().forward(x).masked_fill(torch.arange(64) < 8, -1e9)

    net, x = Masking(64, 64), torch.randn(16, 64)
    small = smash(net, x, words=["-a", "rtn:bits=2,activations=float"])[2]
    expected = pytest.approx(sqnr(small(x)[:, 8:], net(x)[:, 8:]), abs=0.1)
    data = ["--data", tmp_path / "data", "--batch-size", 16]
    result = cli.json("eval", tmp_path / "in.pt", tmp_path / "out.pt", *data)
    assert result["models"][1]["metrics"]["sqnr"]["value"] == expected
    words = ["smash", tmp_path / "in.pt", "--dry-run", "-a", "rtn:bits=2,activations=float"]
    assert cli.json(*words, *data)["quality"]["outputs"][0]["sqnr"] == expected


def test_a_few_classes_that_agree_earn_no_fewer_bits(smash):
    class Deciding(nn.Linear):
        def forward(self, x):
            return super().forward(x).argmax(1), x.mean(1)

    weights, _, _ = smash(Deciding(64, 64), torch.randn(16, 64), calibrates=True)
    assert weights["weight"]["format"] == "q8_0"
