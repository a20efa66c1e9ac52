"""The build backend of the Python package: scikit-build-core, with two steps around it.

Before it, the compiler and the C++ libraries are installed from conda-forge, as `make` does. After
it, auditwheel copies those libraries into the wheel, under names that clash with no others.
"""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scikit_build_core import build

ROOT = Path(__file__).resolve().parents[1]
DEFAULT_TORCH = "2.16.0"
Settings = dict[str, Any] | None

build_sdist = build.build_sdist
prepare_metadata_for_build_wheel = build.prepare_metadata_for_build_wheel


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    torch = os.environ.get("TORCHSMASH_TORCH") or DEFAULT_TORCH
    return [*build.get_requires_for_build_wheel(config_settings), f"torch=={torch}"]


def dynamic_metadata(_settings: Any, _project: Any) -> dict[str, list[str]]:
    """Gives the wheel's one dependency: the PyTorch that it is compiled against."""
    try:
        torch = importlib.metadata.version("torch").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:  # A source archive is built without it.
        torch = DEFAULT_TORCH
    return {"dependencies": [f"torch=={torch}"]}


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    tools = ROOT / ".deps" / "package"
    subprocess.run(["make", "-C", ROOT, tools / ".ready"], check=True)
    defines = {
        "CMAKE_C_COMPILER": tools / "bin" / "clang",
        "CMAKE_CXX_COMPILER": tools / "bin" / "clang++",
        "CMAKE_PREFIX_PATH": tools,
    }
    settings = {f"cmake.define.{name}": str(value) for name, value in defines.items()}
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(
            folder,
            build.build_wheel(folder, settings | (config_settings or {}), metadata_directory),
        )
        repair = [sys.executable, "-m", "auditwheel", "repair", "--strip", str(plain)]
        repair += [
            "--exclude",
            "libtorch[._]*",
            "--exclude",
            "libc10.so",
            "-w",
            f"{folder}/whole",
        ]
        subprocess.run(repair, check=True)
        (whole,) = Path(folder, "whole").iterdir()
        Path(wheel_directory, whole.name).write_bytes(whole.read_bytes())
    return whole.name
