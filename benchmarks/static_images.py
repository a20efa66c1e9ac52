"""How often an image classifier with 8-bit weights and inputs agrees with the float one.

It calibrates on every fifth photo, and scores the others. It needs timm and torchvision, and the
programs of `make test`.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from program import PROGRAM, call, export, print_row, smash
from safetensors.torch import load_file, save_file

RECIPES = [
    "compile rtn:bits=8",
    "compile rtn:bits=8,group_size=row static_activations",
    "compile smoothquant:group_size=row static_activations",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="such as timm/resnet18.a1_in1k")
    parser.add_argument("photos", type=Path)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        model, small, seen, unseen, result = (
            Path(folder) / name for name in ("model.pt", "small.pt", "seen", "unseen", "result")
        )
        photos = load_file(export(arguments.model, model, arguments.photos, 500))["input"]
        is_seen = torch.arange(len(photos)) % 5 == 0
        save_file({"input": photos[is_seen]}, seen)
        save_file({"input": photos[~is_seen]}, unseen)
        with torch.no_grad():
            network = torch.jit.load(model)
            exact = torch.cat([network(batch) for batch in photos[~is_seen].split(16)])

        print_row("Algorithms", "File, MB", "Same class", "Seconds")
        for recipe in RECIPES:
            report = smash(model, small, recipe, "--data", seen, "--flavor", "runtime")
            call(PROGRAM.with_name("run_script"), small, unseen, result)
            same = load_file(result)["output"].argmax(1) == exact.argmax(1)
            size, seconds = report["file_bytes"] / 1e6, report["seconds"]
            print_row(recipe, f"{size:.1f}", f"{same.float().mean():.2%}", f"{seconds:.0f}")


if __name__ == "__main__":
    main()
