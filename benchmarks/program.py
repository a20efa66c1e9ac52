"""What the benchmarks that drive the torchsmash program share."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

ROOT = Path(__file__).parents[1]
PROGRAM = Path(os.environ.get("TORCHSMASH_BIN", ROOT / "build" / "bin")) / "torchsmash"


def text_parser(description: str, models: str, has_peer: bool = False) -> argparse.ArgumentParser:
    """The arguments of a benchmark that calibrates and scores a language model."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("model", help=f"{models}, as a Hugging Face id or folder")
    parser.add_argument("calibration", type=Path, help="wiki.valid.raw")
    parser.add_argument("test", type=Path, help="wiki.test.raw")
    if has_peer:
        parser.add_argument(
            "work", type=Path, help="a folder, in which the peer's files are reused"
        )
    return parser


def call(*command: object) -> str:
    """What any program prints."""
    result = subprocess.run(list(map(str, command)), input="", capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(result.stderr)
    return result.stdout


def export(model: object, output: Path, data: Path, samples: int, *more: object) -> Path:
    """Writes the model as TorchScript unless it is there, and returns the file with its data."""
    if not output.exists():
        script = ROOT / "examples" / "export_torchscript.py"
        call(sys.executable, script, model, output, "--data", data, "--samples", samples, *more)
    return output.with_suffix(".data.safetensors")


def run(*arguments: object) -> Any:
    """A command's JSON, with its wall time in `seconds` and its peak memory in `peak_bytes`."""
    start = time.monotonic()
    with subprocess.Popen([PROGRAM, *map(str, arguments), "--json"], stdout=subprocess.PIPE) as job:
        assert job.stdout is not None
        output = job.stdout.read()
        _, status, usage = os.wait4(job.pid, 0)
    if status != 0:
        raise SystemExit(f"torchsmash {arguments[0]} failed")
    costs = {"seconds": time.monotonic() - start, "peak_bytes": 1024 * usage.ru_maxrss}
    return json.loads(output) | costs


def smash(model: object, output: Path, algorithms: str, *more: object) -> Any:
    """`algorithms` has blanks between them."""
    flags = [part for algorithm in algorithms.split() for part in ("-a", algorithm)]
    return run("smash", model, "-o", output, *flags, *more)


def score(models: list[Path], metrics: str, *more: object) -> list[dict[str, float]]:
    results = run("eval", *models, "--metrics", metrics, *more)["models"]
    return [{name: m["value"] for name, m in result["metrics"].items()} for result in results]


def folder_of(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def save_like(original: Path, tensors: dict[str, torch.Tensor], folder: Path) -> None:
    """Writes a peer's weights as a model that our evaluator reads."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "tokenizer.json"):
        shutil.copyfile(original / name, folder / name)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
