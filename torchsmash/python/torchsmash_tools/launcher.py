"""The `torchsmash` command: the C++ program, with this Python to export models for it."""

import importlib.metadata
import os
import sys

from .versions import check_torch, folder_of


def main() -> None:
    try:
        check_torch(importlib.metadata.version("torch"))
        program = folder_of("torchsmash") / "torchsmash"
        libraries = (folder_of("torch") / "lib" / "libtorch_cpu.so").resolve().parent
    except ImportError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    paths = [str(libraries), os.environ.get("LD_LIBRARY_PATH")]
    settings = {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths)),
        "TORCHSMASH_EXPORTER_PYTHON": sys.executable,
    }
    os.execve(program, ["torchsmash", *sys.argv[1:]], os.environ | settings)


if __name__ == "__main__":
    main()
