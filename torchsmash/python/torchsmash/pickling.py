"""The library writes and reads files, whose bytes a pickle then holds."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")


def bytes_from(save: Callable[[Path], None]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        save(file := Path(folder, "pickled"))
        return file.read_bytes()


def read_with(load: Callable[[Path], Result], stored: bytes) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "pickled")).write_bytes(stored)
        return load(file)
