"""Usage: speed.py [WORD]...

Races our CPU kernels and whole models against their peers, and writes the pages with the results.
With "layers" or "models" it runs and writes only those. With other words it runs the layers
and models whose names start with one, and writes nothing. A word may also be a timm model's id.
The variable TORCHSMASH_DATA names a folder with wikitext-2/ and photos/.
"""

import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

# First, or ONNX Runtime loads the system's C++ library, which may be too old for PyTorch.
import torch

# isort: split
import onnxruntime
import speed_language
import speed_layers
import speed_programs
import speed_report
from program import ROOT
from racing import THREADS, native, race


def describe_machine() -> tuple[str, dict[str, str]]:
    """Returns the name of our kernels, and the facts for a report."""
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    with native(kind="read", bytes_in_turn=speed_layers.BYTES_IN_TURN) as reader:
        speeds = [1e-9 / race({"read": reader}, threads, 1).median("read") for threads in THREADS]
    peer = re.search(
        r"llama-cpp-python==([\d.]+)", (ROOT / "benchmarks" / "fetch_llama_cpp.sh").read_text()
    )
    assert peer is not None
    facts = reader.facts
    return facts["kernels"], {
        "CPU": f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores; "
        f"our kernels are `{facts['kernels']}`",
        "Read bandwidth": f"{speeds[0]:.1f} GB/s with 1 thread, and {speeds[1]:.1f} with 2",
        "Versions": f"LibTorch {facts['libtorch']} with its FBGEMM; "
        f"ONNX Runtime {onnxruntime.__version__}; OpenVINO {version('openvino')}; "
        f"PyTorch {torch.__version__} for frozen TorchScript; "
        f"ggml {facts['ggml']} and llama.cpp from llama-cpp-python {peer[1]}",
    }


def main() -> None:
    words = tuple(sys.argv[1:])
    works = [w for w in speed_layers.WORKS if "layers" in words or w.name.startswith(words or "")]
    known = (*speed_programs.MODELS, *speed_language.MODELS)
    names = [name for name in known if "models" in words or name.startswith(words or "")]
    names += [word for word in words if word.startswith("timm/")]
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

    kernels, machine = describe_machine()
    print(*machine.values(), sep="\n", flush=True)
    programs, languages = [], []
    for name in names:
        if name in speed_language.MODELS:
            languages += speed_language.measure(name, data, work)
        else:
            programs.append(speed_programs.measure(name, data, work, kernels))
    if not words or "models" in words:
        speed_report.write_models(machine, programs, languages, ROOT / "docs", kernels)
    layers = [result for each in works for result in speed_layers.measure(each)]
    if not words or "layers" in words:
        speed_report.write_layers(machine, layers, ROOT / "docs")


if __name__ == "__main__":
    main()
