"""Shows the library's progress."""

import importlib.util
from collections.abc import Callable
from typing import Any

# True for a bar, False for silence, or a function of the stage, the work done and its total.
Progress = bool | Callable[[str, int, int], None]
HAS_TQDM = importlib.util.find_spec("tqdm") is not None


class Reporter:
    """The callback of the library. As a context, it removes a bar that an error left open."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._stage: str | None = None
        self._bar: Any = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        if callable(self._progress):
            self._progress(stage, done, total)
        elif self._progress and HAS_TQDM:
            if stage != self._stage:
                self.__exit__()
                from tqdm.auto import tqdm

                self._stage = stage
                self._bar = tqdm(desc=stage, unit="", unit_scale=True, delay=1, leave=False)
            self._bar.total = total or None
            self._bar.update(done - self._bar.n)

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, *_error: object) -> None:
        if self._bar is not None:
            self._bar.close()
        self._stage = self._bar = None
