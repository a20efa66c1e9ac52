"""The build backend of the Python package: scikit-build-core, with two steps around it.

Before it, the compiler and the C++ libraries are installed from conda-forge, as `make` does. After
it, auditwheel copies those libraries into the wheel, under names that clash with no others,
and their licenses are added.
"""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from auditwheel.wheeltools import InWheel
from scikit_build_core import build

ROOT = Path(__file__).resolve().parents[1]
DEFAULT_TORCH = "2.16.0"
# The Boost license of utfcpp asks for no notice in compiled code.
HEADER_ONLY = ("cli11", "indicators", "nlohmann_json")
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


def add_licenses(wheel: Path, tools: Path) -> None:
    """Copies the license texts of each conda package whose code is in the unpacked wheel."""
    carried = {file.name.rpartition("-")[0] for file in wheel.glob("*.libs/*")}
    (licenses,) = wheel.glob("*.dist-info/licenses")
    for record in tools.glob("conda-meta/*.json"):
        package = json.loads(record.read_bytes())
        libraries = {
            file.removeprefix("lib/").partition(".")[0]
            for file in package["files"]
            if ".so." in file
        }
        if libraries & carried or package["name"] in HEADER_ONLY:
            texts = Path(package["extracted_package_dir"], "info", "licenses")
            shutil.copytree(texts, licenses / f"{package['name']}-{package['version']}")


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
        repair += ["--exclude=libtorch[._]*", "--exclude=libc10.so", f"--wheel-dir={folder}/whole"]
        subprocess.run(repair, check=True)
        (whole,) = Path(folder, "whole").iterdir()
        with InWheel(whole, Path(wheel_directory, whole.name).resolve()) as unpacked:
            add_licenses(unpacked, tools)
    return whole.name
