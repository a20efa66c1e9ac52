"""Plots KL divergence against file size, for our search and for llama.cpp's types of 2 to 6 bits.

It needs what against_llama_cpp.py does, and writes docs/kl-by-size.svg.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from against_llama_cpp import quantize, weights_of
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from program import ROOT, folder_of, print_row, save_like, score, smash

MEGABYTES = {
    "HuggingFaceTB/SmolLM2-135M": (50, 62, 79),
    "openai-community/gpt2": (38, 62, 90),
}
TYPES = ["IQ2_XS", "Q2_K", "IQ3_XXS", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M", "Q6_K"]

Points = dict[str, tuple[float, float]]
"""A file's megabytes and KL divergence, by its name."""


def points_of(original: Path, files: dict[str, Path], test: Path) -> Points:
    """A score is kept next to its file."""
    unscored = [file for file in files.values() if not file.with_suffix(".json").exists()]
    with TemporaryDirectory() as folder:
        models = [Path(folder) / f.stem if f.suffix == ".gguf" else f for f in unscored]
        for file, model in zip(unscored, models, strict=True):
            if model != file:
                save_like(original, weights_of(file, original, max_error=0.7), model)
        settings = ["--data", test, "--max-tokens", 8192]
        scores = score([original, *models], "kl_divergence", *settings)[1:] if models else []
    for file, result in zip(unscored, scores, strict=True):
        file.with_suffix(".json").write_text(json.dumps(result["kl_divergence"]))
    return {
        name: (file.stat().st_size / 1e6, json.loads(file.with_suffix(".json").read_text()))
        for name, file in files.items()
    }


def measure_ours(model: str, calibration: Path, test: Path, work: Path) -> Points:
    original, files = folder_of(model), {}
    for size in MEGABYTES[model]:
        file = files[f"--max-size {size}MB"] = work / f"ours-{size}.safetensors"
        if not file.exists():
            smash(original, file, "", "--data", calibration, "--max-size", f"{size}MB")
    return points_of(original, files, test)


def measure_peer(model: str, calibration: Path, test: Path, work: Path) -> Points:
    original = folder_of(model)
    files = quantize(original, calibration, work, TYPES)
    return points_of(original, {kind: files[f"{kind}, imatrix"] for kind in TYPES}, test)


def draw(axes: Axes, title: str, ours: Points, peer: Points) -> None:
    axes.plot(*zip(*ours.values(), strict=True), "o-", label="torchsmash --max-size")
    axes.plot(*zip(*peer.values(), strict=True), "s", label="llama.cpp, importance matrix")
    for kind, point in peer.items():
        offset, side = (-5, "right") if kind.startswith("IQ") else (5, "left")
        axes.annotate(kind, point, (offset, -2), textcoords="offset points", ha=side, fontsize=7)
    axes.set(title=title, xlabel="File size, MB", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.12)
    axes.grid(alpha=0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="wiki.valid.raw")
    parser.add_argument("test", type=Path, help="wiki.test.raw")
    parser.add_argument("work", type=Path, help="a folder, in which files and scores are reused")
    arguments = parser.parse_args()

    figure = Figure(figsize=(9, 4), layout="constrained")
    panels = figure.subplots(1, len(MEGABYTES), sharey=True)
    print_row("Model", "Weights", "File, MB", "KL")
    for model, axes in zip(MEGABYTES, panels, strict=True):
        name = Path(model).name
        work = arguments.work / name
        work.mkdir(parents=True, exist_ok=True)
        ours = measure_ours(model, arguments.calibration, arguments.test, work)
        peer = measure_peer(model, arguments.calibration, arguments.test, work)
        for weights, (megabytes, divergence) in (ours | peer).items():
            print_row(name, weights, f"{megabytes:.1f}", f"{divergence:.3g}")
        draw(axes, name, ours, peer)
    panels[0].set_ylabel("KL divergence from the original, nats")
    panels[0].legend(fontsize=8, loc="lower left")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "size"}):
        figure.savefig(ROOT / "docs" / "kl-by-size.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
