"""What `smash` does, and with what data."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

from . import _native
from .data import DataModule, data_from
from .errors import BadInputError
from .preprocessing import processor_from, tokenizer_from


class Options(dict[str, Any]):
    """An algorithm's options, through which `config["rtn"]["bits"] = 4` reaches the config."""

    def __init__(self, config: "SmashConfig", key: str, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self._config, self._key = config, key

    def __setitem__(self, option: str, value: Any) -> None:
        self._config[f"{self._key}.{option}"] = value
        super().__setitem__(option, value)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class SmashConfig:
    """Takes `{"rtn": {"bits": 8}}`, names such as `["hadamard", "gptq:bits=4"]`, or one name.

    Every change is validated at once. Keys are those of the C++ class.
    """

    def __init__(self, algorithms: Mapping[str, Any] | Iterable[str] | str = ()) -> None:
        self._native = _native.SmashConfig(
            dict(algorithms) if isinstance(algorithms, Mapping) else {}
        )
        self._data: DataModule | None = None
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
        return Options(self, key, value) if isinstance(value, dict) else value

    def __setitem__(self, key: str, value: Any) -> None:
        self._native.set(key, value)

    def __contains__(self, key: str) -> bool:
        return self._native.contains(key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SmashConfig) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return f"SmashConfig({self.to_dict()!r})"
