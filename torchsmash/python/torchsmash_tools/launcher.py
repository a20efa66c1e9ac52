"""The `torchsmash` command: the C++ program, with this Python to export models for it."""

import importlib.metadata
import os
import ssl
import sys

from .versions import check_torch, folder_of


def use_system_certificates() -> None:
    """The libcurl in a wheel would look for certificates where it was built."""
    is_set = os.environ.keys() & {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}
    if not is_set and (bundle := ssl.get_default_verify_paths().cafile):
        os.environ["CURL_CA_BUNDLE"] = bundle


def main() -> None:
    try:
        check_torch(importlib.metadata.version("torch"))
        program = folder_of("torchsmash") / "torchsmash"
        libraries = (folder_of("torch") / "lib" / "libtorch_cpu.so").resolve().parent
    except ImportError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    use_system_certificates()
    paths = [str(libraries), os.environ.get("LD_LIBRARY_PATH")]
    settings = {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths)),
        "TORCHSMASH_EXPORTER_PYTHON": sys.executable,
    }
    os.execve(program, ["torchsmash", *sys.argv[1:]], os.environ | settings)


if __name__ == "__main__":
    main()
