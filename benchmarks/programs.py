"""Exports pretrained models to .pt2, and compares our runtime with PyTorch's eager mode.

For each it prints the error at other input sizes, and then what `smash` makes of it, or with
--speed the speed and the peak memory. TORCHSMASH_BIN may name the folder of another build, which
should use the LibTorch of this Python.
"""

import argparse
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
from program import PROGRAM, ROOT, call, print_row, run, smash
from racing import THREADS, process, race
from safetensors.torch import load_file, save_file
from torch.utils._pytree import tree_leaves

sys.path.append(str(ROOT / "torchsmash" / "python"))

MODELS = {
    "ResNet-50": "timm/resnet50.a1_in1k",
    "MobileNetV3": "timm/mobilenetv3_small_100.lamb_in1k",
    "ViT": "google/vit-base-patch16-224",
    "DINOv2": "facebook/dinov2-small",
    "DETR": "facebook/detr-resnet-50",
    "BERT for NER": "dslim/bert-base-NER",
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "flan-t5-small": "google/flan-t5-small",
    "wav2vec2": "facebook/wav2vec2-base-960h",
    "Whisper-tiny": "openai/whisper-tiny",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M",
}
CONTENDER = PROGRAM.with_name("program_contender")


def save_inputs(inputs: Any, path: Path) -> Path:
    save_file({f"input.{i}": x.contiguous().clone() for i, x in enumerate(inputs)}, path)
    return path


def our_outputs(file: Path, inputs: Any) -> tuple[list[torch.Tensor], list[str]]:
    """Also returns the names of the weights that were dequantized."""
    data, results = save_inputs(inputs, file.with_suffix(".in")), file.with_suffix(".out")
    facts = json.loads(call(CONTENDER, file, data, results))
    outputs = load_file(results)
    return [outputs[str(i)] for i in range(len(outputs))], facts["dequantized"]


def largest_error(ours: list[torch.Tensor], theirs: Any) -> float:
    """Returns the largest difference, relative to the largest value where that is below 1."""
    tensors = [leaf for leaf in tree_leaves(theirs) if isinstance(leaf, torch.Tensor)]
    return max(
        ((a.double() - b).abs().max() / b.abs().max().clamp(1e-30, 1)).item()
        for a, b in zip(ours, tensors, strict=True)
    )


def serve_eager(model: str, data: Path) -> None:
    """The other side of a race, in a process of its own for the sake of its peak memory."""
    from torchsmash_tools.recipes import recipe_for

    network = recipe_for(model).network.eval()
    inputs = [x for _, x in sorted(load_file(data).items())]
    network(*inputs)
    print("{}", flush=True)
    for line in sys.stdin:
        threads, calls = map(int, line.split())
        torch.set_num_threads(threads)
        start = time.perf_counter()
        for _ in range(calls):
            network(*inputs)
        print((time.perf_counter() - start) / calls, flush=True)


def peak_megabytes(process_id: int) -> str:
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process_id}/status").read_text())
    assert found is not None
    return f"{int(found[1]) * 1024 / 1e6:.0f}"


def compare_speed(model: str, file: Path, data: Path) -> list[str]:
    with (
        process(CONTENDER, file, data) as ours,
        process(sys.executable, __file__, file.parent, model, "--serve", data) as eager,
    ):
        calls = max(1, round(0.15 / ours.turn(1, 1)))
        races = [race({"ours": ours, "eager": eager}, threads, calls) for threads in THREADS]
        gains = ", ".join(f"{each.gain_over('eager'):.2f}" for each in races)
        return [gains, *(peak_megabytes(side.facts["process"]) for side in (ours, eager))]


def compress(file: Path, inputs: Any, expected: Any) -> list[str]:
    small, exact = file.with_suffix(".small.pt2"), file.with_suffix(".exact.pt2")
    report = run("smash", file, "-o", small)
    ours, dequantized = our_outputs(small, inputs)
    wanted = tree_leaves(expected)[0]
    sqnr = 20 * (wanted.norm() / (ours[0] - wanted).norm()).log10().item()
    linear = {w["name"] for w in report["weights"] if w["role"] in ("linear", "attention")}
    torch.export.load(small).module()(*inputs)
    smash(file, exact, "rtn:bits=8,activations=float")
    error = largest_error(our_outputs(exact, inputs)[0], torch.export.load(exact).module()(*inputs))
    exact.unlink()
    share = report["file_bytes"] / report["original_file_bytes"]
    return [f"{share:.1%}", f"{sqnr:.1f}", str(len(linear & set(dequantized))), f"{error:.0e}"]


def measure(name: str, work: Path, times: bool) -> None:
    from torchsmash_tools.recipes import recipe_for
    from torchsmash_tools.tracing import exported

    model = MODELS.get(name, name)
    recipe, file = recipe_for(model), work / f"{model.replace('/', '-')}.pt2"
    network = recipe.network.eval()
    if not file.exists():
        examples = recipe.example(2, 16), recipe.example(1, 23)
        torch.export.save(exported(network, *examples, recipe.dynamic_axes), file)
    inputs = recipe.example(1 if times else 3, 64 if times else 29)
    if 2 in recipe.dynamic_axes:
        inputs = (inputs[0][..., :352, :416],)
    expected = network(*inputs)
    error = f"{largest_error(our_outputs(file, inputs)[0], expected):.0e}"
    if times:
        print_row(name, error, *compare_speed(model, file, file.with_suffix(".in")))
    else:
        print_row(name, error, *compress(file, inputs, expected))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path, help="a folder, in which exports are reused")
    parser.add_argument("models", nargs="*", default=list(MODELS), help="names or hub ids")
    parser.add_argument("--speed", action="store_true", help="race the uncompressed programs")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.serve:
        serve_eager(arguments.models[0], arguments.serve)
        return
    arguments.work.mkdir(exist_ok=True)
    timed = ["Speedup, 1 and 2 threads", "Our peak, MB", "Eager's peak, MB"]
    smashed = ["Size", "SQNR, dB", "Dense fallbacks", "Error against stock PyTorch"]
    print_row("Model", "Error", *(timed if arguments.speed else smashed))
    for name in arguments.models:
        measure(name, arguments.work, arguments.speed)


if __name__ == "__main__":
    main()
