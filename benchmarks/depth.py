"""Times the default on frozen TorchScript files of 100 and of 1,000 layers."""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from program import print_row, run

DEPTHS, ROUNDS = (100, 1000), 5


def seconds_to_smash(model: Path) -> float:
    start = time.perf_counter()
    run("smash", model, "-o", model.with_suffix(".small.pt"))
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        models = [Path(folder) / f"{depth}.pt" for depth in DEPTHS]
        for depth, model in zip(DEPTHS, models, strict=True):
            net = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(depth))).eval()
            torch.jit.freeze(torch.jit.trace(net, torch.ones(1, 64), check_trace=False)).save(model)
        rounds = [[seconds_to_smash(model) for model in models] for _ in range(ROUNDS)]
    print_row(*(f"seconds for {depth}" for depth in DEPTHS), "ratio")
    columns = zip(*((few, many, many / few) for few, many in rounds), strict=True)
    print_row(*(f"{statistics.median(column):.1f}" for column in columns))


if __name__ == "__main__":
    main()
