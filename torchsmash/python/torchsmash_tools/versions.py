"""Finds the compiled package without loading it, and checks that PyTorch suits it."""

import importlib.util
from pathlib import Path


def folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ImportError(f"the package {package} is not installed")
    return Path(spec.origin).parent


def check_torch(installed: str) -> None:
    """LibTorch's binary interface changes with every release."""
    wanted = (folder_of("torchsmash") / "torch_version.txt").read_text().strip()
    if installed.partition("+")[0] != wanted:
        raise ImportError(
            f"this torchsmash was built for PyTorch {wanted}, but {installed} is installed; "
            f"install torch=={wanted}, or build torchsmash for your version"
        )
