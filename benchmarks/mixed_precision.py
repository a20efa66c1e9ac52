"""Compares a searched plan with uniform bits from the same quantizer, at the same file size."""

import argparse
import tempfile
from pathlib import Path

from program import print_row, score, smash


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a language model, or TorchScript that carries its processor")
    parser.add_argument("calibration", type=Path, help="a text, or a folder of photos")
    parser.add_argument("test", type=Path, help="another")
    parser.add_argument("--algorithms", default="hadamard gptq", help="ending in the quantizer")
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 3])
    arguments = parser.parse_args()
    data = ["--data", arguments.calibration]
    test = ["--data", arguments.test]
    if arguments.test.is_dir():
        data += ["--batch-size", 4, "--flavor", "runtime"]
        test += ["--batch-size", 8]
    else:
        test += ["--max-tokens", 8192]

    with tempfile.TemporaryDirectory() as folder:
        files, reports = [], []
        for bits in arguments.bits:
            uniform, mixed = (Path(folder) / f"{name}{bits}" for name in ("uniform", "mixed"))
            recipe = f"{arguments.algorithms}:bits={bits},head_bits={bits}"
            size = smash(arguments.model, uniform, recipe, *data)["file_bytes"]
            reports.append(
                smash(arguments.model, mixed, arguments.algorithms, *data, "--max-size", size)
            )
            files += [uniform, mixed]
        scores = score([arguments.model, *files], "kl_divergence,disk_memory", *test)[1:]
    print_row(
        "Bits",
        "Uniform, MB",
        "Its KL",
        "Plan, MB",
        "Its KL",
        "Predicted",
        "Ratio",
        "Seconds",
        "Peak, GB",
    )
    for bits, even, found, report in zip(
        arguments.bits, scores[::2], scores[1::2], reports, strict=True
    ):
        cells = [f"{s[key]:.4g}" for s in (even, found) for key in ("disk_memory", "kl_divergence")]
        predicted = report["search"]["chosen"]["predicted_loss"]
        ratio = found["kl_divergence"] / even["kl_divergence"]
        costs = [f"{report['seconds']:.0f}", f"{report['peak_bytes'] / 1e9:.1f}"]
        print_row(bits, *cells, f"{predicted:.3g}", f"{ratio:.2f}", *costs)


if __name__ == "__main__":
    main()
