"""What `smash` does, and with what data."""

import os
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from types import MappingProxyType
from typing import Any, NoReturn, Self

from . import _native
from .data import DataModule, data_from
from .errors import BadInputError
from .preprocessing import processor_from, tokenizer_from


def frozen(value: Any) -> Any:
    """A change to a copy of a nested value would be lost, so it cannot be made."""
    if isinstance(value, dict):
        return MappingProxyType({key: frozen(item) for key, item in value.items()})
    return tuple(map(frozen, value)) if isinstance(value, list) else value


class Options(MutableMapping[str, Any]):
    """A view of a config's key, through which `config["rtn"]["bits"] = 4` reaches the config."""

    def __init__(self, config: _native.SmashConfig, key: str) -> None:
        self._config, self._key = config, key

    def __getitem__(self, option: str) -> Any:
        return frozen(self._config.get(self._key)[option])

    def __setitem__(self, option: str, value: Any) -> None:
        if self._key == "target_modules":
            self._config.set(self._key, self._config.get(self._key) | {option: value})
        else:
            self._config.set(f"{self._key}.{option}", value)

    def __delitem__(self, option: str) -> None:
        raise TypeError("an option cannot be removed; set it to its default")

    def __iter__(self) -> Iterator[str]:
        return iter(self._config.get(self._key))

    def __len__(self) -> int:
        return len(self._config.get(self._key))

    def __repr__(self) -> str:
        return repr(self._config.get(self._key))


class SmashConfig:
    """Takes `{"rtn": {"bits": 8}}`, names such as `["hadamard", "gptq:bits=4"]`, or one name.

    Every change is validated at once. Keys are those of the C++ class.
    """

    def __init__(self, algorithms: Mapping[str, Any] | Iterable[str] | str = ()) -> None:
        self._native = _native.SmashConfig(
            dict(algorithms) if isinstance(algorithms, Mapping) else {}
        )
        self._data: DataModule | None = None
        self._resume_folder = ""
        self.tokenizer: Any = None
        self.processor: Any = None
        if not isinstance(algorithms, Mapping):
            for algorithm in [algorithms] if isinstance(algorithms, str) else algorithms:
                self.add(algorithm)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        return cls(_native.SmashConfig.from_file(path).to_json())

    def add(self, algorithm: str, **options: Any) -> Self:
        self._native.add(algorithm, options or None)
        return self

    def add_data(
        self,
        data: Any,
        *,
        batch_size: int | None = None,
        max_samples: int | None = None,
        context: int | None = None,
    ) -> Self:
        """Sets the calibration data, which is a `DataModule` or the source of one."""
        self._data = data_from(
            data, batch_size=batch_size, max_samples=max_samples, context=context
        )
        return self

    def add_tokenizer(self, tokenizer: Any) -> Self:
        """Takes a transformers tokenizer or a model's id. It is saved with the model."""
        self.tokenizer = tokenizer_from(tokenizer)
        return self

    def add_processor(self, processor: Any) -> Self:
        """Takes a transformers processor, a model's id, or a function of a raw batch."""
        self.processor = processor_from(processor)
        return self

    def set_resume_folder(self, folder: str | os.PathLike[str]) -> Self:
        """Keeps each calibrated weight there, so that an interrupted run can go on."""
        self._resume_folder = os.fspath(folder)
        self._native.set_resume_folder(folder)
        return self

    @property
    def data(self) -> DataModule | None:
        """The data with the tokenizer and the processor, as a `Task` takes it."""
        if self._data is None:
            return None
        return data_from(self._data, tokenizer=self.tokenizer, processor=self.processor)

    def to_dict(self) -> dict[str, Any]:
        return self._native.to_json()

    def __getitem__(self, key: str) -> Any:
        try:
            value = self._native.get(key)
        except BadInputError as error:
            raise KeyError(str(error)) from None
        return Options(self._native, key) if isinstance(value, dict) else frozen(value)

    def __setitem__(self, key: str, value: Any) -> None:
        self._native.set(key, value)

    def __contains__(self, key: str) -> bool:
        return self._native.contains(key)

    def __iter__(self) -> NoReturn:
        raise TypeError("a SmashConfig is not iterable; use to_dict, or copy.copy")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_native": self.to_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _native=_native.SmashConfig(state["_native"]))
        self._native.set_resume_folder(self._resume_folder)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SmashConfig) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return f"SmashConfig({self.to_dict()!r})"
