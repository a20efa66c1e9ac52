"""The front doors: `smash`, `preview` and `inspect`."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from torch import nn

from . import _native
from ._native import SmashedModel as NativeSmashedModel
from ._native import SmashReport
from .batches import example_for
from .changes import changing
from .config import SmashConfig
from .description import description_of
from .errors import BadInputError
from .modules import Arguments, Model, evaluating, native_model
from .preprocessing import files_of
from .programs import export
from .progress import Progress, Reporter
from .serialization import described

Config = SmashConfig | Mapping[str, Any] | Iterable[str] | str
Result = TypeVar("Result")


class SmashedModel:
    """The model that was passed to `smash`, with a record of what was done to it.

    It is called as the model is, and passes other attributes, such as `generate`, on to it.
    """

    model: Any
    _native: NativeSmashedModel

    def __init__(self, model: Model, native: NativeSmashedModel) -> None:
        vars(self).update(model=model, _native=native)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.model(*arguments, **named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "model":
            raise AttributeError(name)
        return getattr(self.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.model, name, value)

    def __reduce__(self) -> Any:
        raise TypeError("a SmashedModel cannot be copied or pickled, but its .model can")

    def __repr__(self) -> str:
        return repr(self.report())

    @property
    def smash_config(self) -> SmashConfig:
        """The algorithms that were run, which are the default ones if none was named."""
        return SmashConfig(self._native.config())

    def report(self) -> SmashReport:
        return self._native.report()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file that C++ loads: safetensors for a module, and a `.pt2` for a program."""
        self._native.save(described(self.model, path, self._native.attachments()), path)

    def export(
        self,
        path: str | os.PathLike[str],
        example_inputs: Any,
        dynamic_axes: Sequence[int] | None = None,
    ) -> None:
        """Writes the compressed model with its code, as a `.pt2` program for C++.

        `example_inputs` is a tensor, or a tuple or a dict of them. By default the batch size is
        dynamic, and so is the length of a model whose first input is token ids.
        """
        if not isinstance(self.model, nn.Module):
            raise BadInputError("a program is exported already; save writes it")
        export(self.model, path, example_inputs, dynamic_axes, self._native.attachments())


def run(
    compress: Callable[..., Result],
    model: Model,
    config: Config,
    example_inputs: Any,
    progress: Progress,
) -> Result:
    config = config if isinstance(config, SmashConfig) else SmashConfig(config)
    with Reporter(progress) as show, evaluating(model), changing(model):
        data, batches, example, arguments = config.data, None, None, Arguments()
        if data is not None:
            batches, arguments = data.resolve(model, True, show)
        elif example_inputs is not None:
            example = example_for(model, example_inputs)
            arguments = example.arguments
        native = native_model(model, arguments)
        if example is not None:
            native.set_example_inputs(example.inputs)
        used = config if data is None else data
        for files in (files_of(used.processor), files_of(used.tokenizer), description_of(model)):
            for name, text in files.items():
                native.attach(name, text)
        return compress(native, config._native, batches, show)


def smash(
    model: Model, config: Config = (), *, example_inputs: Any = None, progress: Progress = True
) -> SmashedModel:
    """Compresses the model's weights in place. If it raises, the model is unchanged.

    Without data, `example_inputs` show how each weight is used, and let it check its result.
    """
    smashed = SmashedModel(model, run(_native.smash, model, config, example_inputs, progress))
    for warning in smashed.report().warnings:
        warnings.warn(warning, stacklevel=2)
    return smashed


def preview(
    model: Model, config: Config = (), *, example_inputs: Any = None, progress: Progress = True
) -> SmashReport:
    """Returns the report that `smash` would give, without changing the model."""
    return run(_native.preview, model, config, example_inputs, progress)


def inspect(model: Model | str | os.PathLike[str]) -> SmashReport:
    """Describes the weights of a model or of a file."""
    return _native.inspect(model if isinstance(model, str | os.PathLike) else native_model(model))
