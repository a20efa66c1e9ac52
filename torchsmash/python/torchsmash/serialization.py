"""Files of a module's weights."""

import os
from collections.abc import Mapping

from torch import nn

from . import _native
from .changes import changing
from .description import description_of
from .errors import BadInputError
from .modules import Model, native_model

Location = str | os.PathLike[str]


def described(model: Model, path: Location, attachments: Mapping[str, str]) -> _native.Model:
    """Returns the model as it is now, with the attachments that its file at `path` gets."""
    if isinstance(model, nn.Module) and os.fspath(path).endswith(".pt2"):
        raise BadInputError(
            "save writes a module as safetensors; SmashedModel.export writes a .pt2"
        )
    native = native_model(model)
    for name, text in {**attachments, **description_of(model)}.items():
        native.attach(name, text)
    return native


def save(model: nn.Module, path: Location, attachments: Mapping[str, str] | None = None) -> None:
    """Writes the state dict as one safetensors file, in which packed weights stay packed."""
    _native.save(described(model, path, attachments or {}), path)


def load(model: nn.Module, path: Location) -> dict[str, str]:
    """Loads a file into the model, and returns its attachments. An error changes nothing."""
    with changing(model):
        return _native.load(native_model(model), path)


def unpack(model: nn.Module) -> None:
    """Dequantizes every packed weight into an ordinary parameter."""
    with changing(model):
        _native.unpack(native_model(model))
