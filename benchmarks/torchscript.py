"""Usage: torchscript.py TEXT_FILE IMAGE_FOLDER WAV_FOLDER WORK_FOLDER

Exports five pretrained models, traced and frozen, and compresses each with no data. Prints their
sizes, their agreement with the original in stock Python, and their speeds.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from program import PROGRAM, call, export, print_row, run
from safetensors.torch import load_file

MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": 0,
    "distilbert/distilgpt2": 0,
    "timm/resnet18.a1_in1k": 1,
    "google/vit-base-patch16-224": 1,
    "openai/whisper-tiny": 2,
}


def smash(source: Path, name: str, *options: str) -> tuple[Path, Any]:
    output = source.with_suffix(f".{name}.pt")
    return output, run("smash", source, "-o", output, *options)


def share_of_size(report: Any) -> str:
    return f"{report['file_bytes'] / report['original_file_bytes']:.1%}"


@torch.no_grad()
def measure(source: Path, data: Path) -> list[str]:
    inputs = [tensor for name, tensor in sorted(load_file(data).items()) if name != "label"]

    def in_python(file: Path) -> Any:
        return torch.jit.load(file)(*inputs).flatten(1).double()

    eight, report = smash(source, "8")
    matrices = [weight for weight in report["weights"] if len(weight["shape"]) > 1]
    taken = sum(weight["original_bytes"] for weight in matrices if weight["algorithm"])
    original = in_python(source)
    cells = [
        f"{taken / sum(weight['original_bytes'] for weight in matrices):.1%}",
        share_of_size(report),
        share_of_size(smash(source, "4", "-a", "rtn:bits=4")[1]),
    ]

    def packed(file: Path) -> Any:
        call(PROGRAM.with_name("run_script"), file, data, result := file.with_suffix(".result"))
        return load_file(result)["output"].flatten(1).double()

    stock = in_python(eight)
    for output in (stock, packed(eight)):
        cosines = torch.cosine_similarity(output, original)
        cells.append(f"{cosines.mean():.5f} ({cosines.min():.5f})")
    exact = packed(smash(source, "exact", "-a", "rtn:bits=8,activations=float")[0])
    return [*cells, f"{(exact - stock).norm() / stock.norm():.0e}"]


def main() -> None:
    *inputs, work = map(Path, sys.argv[1:])
    work.mkdir(parents=True, exist_ok=True)
    for model, kind in MODELS.items():
        for form, options in (("traced", []), ("frozen", ["--freeze"])):
            source = work / f"{Path(model).stem}-{form}.pt"
            data = export(
                model, source, inputs[kind], 16, "--length", 32, "--hidden-states", *options
            )
            print_row(model, form, *measure(source, data))
        files = [source.with_suffix(".8.pt"), smash(source, "runtime", "--flavor", "runtime")[0]]
        print(call(PROGRAM.with_name("script_benchmark"), data, source, *files), flush=True)


if __name__ == "__main__":
    main()
