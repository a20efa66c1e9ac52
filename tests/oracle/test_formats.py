"""Our files, read with the safetensors package as docs/file-format.md describes them."""

import json

import gguf
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def unpack(packed, bits, count):
    flat = np.unpackbits(packed, axis=1, bitorder="little")[:, : count * bits]
    return np.packbits(flat.reshape(len(packed), count, bits), axis=2, bitorder="little")[..., 0]


def stored_columns(entry, parts, columns):
    """For each row, the columns of its stored values. Those past the end are padding."""
    if "bitmask" in parts:
        return [np.flatnonzero(row) for row in unpack(parts["bitmask"], 1, columns)]
    if "positions" in parts:
        kept, run = entry["pattern"]
        starts = np.arange(0, columns, run).repeat(kept)
        return starts + unpack(parts["positions"], run.bit_length() - 1, len(starts))
    return [np.arange(columns)] * len(parts["values"])


def spread(entry, parts, rows, columns):
    """The codes as a matrix, and which of them are stored."""
    codes, stored = np.zeros((rows, columns), np.uint8), np.zeros((rows, columns), bool)
    values = parts["values"].reshape(1, -1)
    for row, places in enumerate(stored_columns(entry, parts, columns)):
        own, values = np.hsplit(values, [-(-len(places) * entry["bits"] // 8)])
        real = places < columns
        codes[row, places[real]] = unpack(own, entry["bits"], len(places))[0, real]
        stored[row, places[real]] = True
    return codes, stored


def folded(matrix, entry, parts):
    """The matrix for inputs that are neither scaled nor rotated."""
    if block := entry.get("rotation"):
        signs = (-1.0) ** np.bitwise_count(np.arange(block)[:, None] & np.arange(block))
        matrix = (matrix.reshape(-1, block) @ signs / block**0.5).reshape(matrix.shape)
    if "input_scales" in parts:
        matrix = matrix * np.resize(parts["input_scales"], matrix.shape[1])
    return matrix.astype(np.float32)


def trellis_levels(codes, bits, tables):
    def above(lag):
        rows = np.arange(len(codes))
        return np.where(rows[:, None] % 256 >= lag, np.roll(codes, lag, axis=0), 0)

    mixed = codes ^ above({2: 4, 3: 3, 4: 2, 5: 2}[bits])
    sums = tables[0][mixed % 16] + tables[1][above(1) % 16]
    return np.where(mixed < 16, sums, -1 - sums)


def matrices(path):
    """Yields each compressed weight's name, axes and float32 matrix."""
    with safe_open(path, "np") as file:
        for name, entry in json.loads(file.metadata()["torchsmash"])["weights"].items():
            parts = {part: file.get_tensor(f"{name}.{part}") for part in entry["parts"]}
            bits, scales = entry["bits"], parts["scales"].astype(np.float32)
            columns = np.prod(entry["shape"]) // len(scales)
            group = np.arange(columns) // entry["group_size"]
            codes, stored = spread(entry, parts, len(scales), columns)
            if entry.get("codec") == "trellis":
                levels = trellis_levels(codes, bits, parts["codebook"])
            elif "codebook" in parts:
                levels = parts["codebook"][codes]
            elif "zero_points" in parts:
                zeros = unpack(parts["zero_points"], bits, scales.shape[1])
                levels = codes.astype(np.float32) - zeros[:, group]
            else:
                levels = codes.astype(np.float32) - 2 ** (bits - 1)
            values = levels * scales[:, group]
            if "offsets" in parts:
                values = codes * scales[:, group] + parts["offsets"][:, group]
            yield name, entry["axes"], folded(np.where(stored, values, 0), entry, parts)


def check_against_gguf(cli, folder, output, name):
    report = cli.json("smash", folder, "-o", output, "-a", f"rtn:format={name}")
    original = load_file(folder / "model.safetensors")
    kind = gguf.GGMLQuantizationType[name.upper()]
    checked = 0
    for weight, axes, ours in matrices(output):
        matrix = original[weight].float().permute(axes).contiguous().numpy()
        theirs = gguf.dequantize(gguf.quantize(matrix, kind), kind)
        assert np.array_equal(ours.view(np.uint32), theirs.view(np.uint32)), weight
        checked += 1
    assert checked == sum(tensor.ndim == 2 for tensor in original.values())
    return report


@pytest.mark.parametrize(("name", "bits"), [("q4_0", 4.6), ("q8_0", 8.6)])
def test_a_pretrained_model_equals_gguf_bit_for_bit(cli, hub_folder, tmp_path, name, bits):
    report = check_against_gguf(cli, hub_folder(SMOLLM2), tmp_path / "out", name)
    assert report["bits"] <= bits
    assert report["bytes"] == sum(t.nbytes for t in load_file(tmp_path / "out").values())


@pytest.mark.parametrize("name", ["q4_0", "q8_0"])
def test_ties_zeros_and_tiny_blocks_equal_gguf(cli, tiny_model, tmp_path, name):
    folder = tiny_model("gpt2")
    tensors = load_file(folder / "model.safetensors")
    table = tensors["transformer.wte.weight"]
    table[0] = 0
    table[1:65] = torch.randint(-16, 17, (64, 64)) / 2
    table[65:129] = torch.randint(-254, 255, (64, 64)) / 2
    table[65:129, ::32] = 127
    table[129:161] *= torch.logspace(-9, 0, 32)[:, None]
    save_file({key: value.clone() for key, value in tensors.items()}, folder / "model.safetensors")
    check_against_gguf(cli, folder, tmp_path / "out", name)


@pytest.mark.parametrize(
    ("options", "earlier"),
    [
        ("bits=3,group_size=20,symmetric=false", None),
        ("bits=7,group_size=row", None),
        ("codebook=nf4", None),
        ("bits=2", None),
        ("codebook=trellis,bits=2", None),
        ("codebook=trellis,bits=3,group_size=20", "hadamard"),
        ("codebook=trellis,bits=4", None),
        ("codebook=trellis,bits=5", "hadamard"),
        ("bits=5,symmetric=false", "magnitude:sparsity=0.7"),
        ("codebook=iq4_nl", "magnitude:pattern=2:4"),
        ("bits=3", "random:pattern=2:8"),
        ("offset=true,clip=true", "hadamard"),
        ("bits=6", "smoothquant"),
    ],
)
def test_the_documented_values_are_the_ones_that_run(cli, tiny_model, tmp_path, options, earlier):
    folder = tiny_model("gpt2", n_inner=70)
    output = tmp_path / "out"
    algorithms = ["-a", f"rtn:{options},activations=float,include=*"]
    cli.json("smash", folder, "-o", output, *algorithms, *(["-a", earlier] if earlier else []))
    tensors = load_file(folder / "model.safetensors")
    for name, axes, matrix in matrices(output):
        tensors[name] = torch.from_numpy(matrix).permute(axes).contiguous()
    save_file({key: value.clone() for key, value in tensors.items()}, folder / "model.safetensors")
    models = cli.json("eval", folder, output, "--metrics", "kl_divergence", "--max-tokens", 256)
    assert models["models"][1]["metrics"]["kl_divergence"]["value"] < 1e-6


def test_iq4_nl_has_ggmls_levels(cli, tiny_model, tmp_path):
    cli.json("smash", tiny_model(), "-o", tmp_path / "out", "-a", "rtn:codebook=iq4_nl,include=*")
    levels = load_file(tmp_path / "out")["lm_head.weight.codebook"]
    assert tuple(levels.tolist()) == gguf.quants.IQ4_NL.kvalues
