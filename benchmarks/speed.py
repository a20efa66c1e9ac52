"""Usage: speed.py [WORD]...

Races our CPU kernels and whole models against their peers, and writes docs/speed.md and its plot.
With words it runs only the layers and models whose names start with one, and writes nothing.
The variable TORCHSMASH_DATA names a folder with wikitext-2/wiki.test.raw and photos/.
"""

import os
import platform
import re
import sys
from pathlib import Path

# First, or ONNX Runtime loads the system's C++ library, which may be too old for PyTorch.
import torch  # noqa: F401

# isort: split
import onnxruntime
import speed_layers
import speed_models
import speed_report
from program import ROOT
from racing import THREADS, native, race


def describe_machine() -> dict[str, str]:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    with native(kind="read", bytes_in_turn=speed_layers.BYTES_IN_TURN) as reader:
        speeds = [1e-9 / race({"read": reader}, threads, 1).median("read") for threads in THREADS]
    peer = re.search(
        r"llama-cpp-python==([\d.]+)", (ROOT / "benchmarks" / "fetch_llama_cpp.sh").read_text()
    )
    assert peer is not None
    facts = reader.facts
    return {
        "CPU": f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores; "
        f"our kernels are `{facts['kernels']}`",
        "Read bandwidth": f"{speeds[0]:.1f} GB/s with 1 thread, and {speeds[1]:.1f} with 2",
        "Versions": f"LibTorch {facts['libtorch']} with its FBGEMM; "
        f"ONNX Runtime {onnxruntime.__version__}; "
        f"ggml {facts['ggml']} and llama.cpp from llama-cpp-python {peer[1]}",
    }


def main() -> None:
    words = tuple(sys.argv[1:])
    works = [work for work in speed_layers.WORKS if work.name.startswith(words or "")]
    names = [name for name in ("SmolLM2", *speed_models.SCRIPTS) if name.startswith(words or "")]
    if not works and not names:
        raise SystemExit(f"no name starts with {' or '.join(words)}\n\n{__doc__}")
    data = Path(os.environ.get("TORCHSMASH_DATA", ""))
    for needed in ("wikitext-2/wiki.test.raw", "photos") if names else ():
        if not (data / needed).exists():
            raise SystemExit(
                f"set TORCHSMASH_DATA to a folder with {needed}, to measure quality on"
            )
    work = ROOT / "build" / "speed"
    work.mkdir(exist_ok=True)

    machine = describe_machine()
    print(*machine.values(), sep="\n", flush=True)
    target = 2 if "vnni" in machine["CPU"] else 1.4
    models = []
    for name in names:
        if name in speed_models.SCRIPTS:
            models.append(speed_models.measure_script(name, data, work, target))
        else:
            models.append(speed_models.measure_language_model(data, work))
        print(name, models[-1].quality, flush=True)
    layers = [result for each in works for result in speed_layers.measure(each)]
    if not words:
        speed_report.write(machine, layers, models, ROOT / "docs")


if __name__ == "__main__":
    main()
