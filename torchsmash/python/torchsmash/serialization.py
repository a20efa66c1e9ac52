"""Files of weights, and `.pt2` programs."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import _native
from .batches import batch_for
from .description import description_of
from .errors import BadInputError
from .modules import (
    Model,
    depthwise_layers,
    evaluating,
    follow_widths,
    is_from,
    native_model,
    tensors_in,
)
from .weights import is_packed, mark_weights, values_of

Location = str | os.PathLike[str]


def borrows_memory(tensor: torch.Tensor) -> bool:
    if _native.is_virtual(tensor) or tensor.layout != torch.strided or not tensor.is_cpu:
        return False
    return not tensor.untyped_storage().resizable() and not tensor.is_shared()


def detach_buffers(model: nn.Module) -> None:
    """A buffer that was loaded as a view of a checkpoint would hold it even with other data."""
    aliases: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer._is_view() and borrows_memory(buffer):
                setattr(module, name, aliases.setdefault(buffer, buffer.data))


def let_go_of_checkpoint(model: nn.Module) -> None:
    """A mapped checkpoint stays in memory, whole, while a single bias or norm refers to it."""
    copies: dict[Any, torch.Tensor] = {}
    for tensor in filter(borrows_memory, [*model.parameters(), *model.buffers()]):
        with torch.inference_mode(tensor.is_inference()):
            key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            tensor.data = copies.setdefault(key, tensor.detach().clone())


@contextmanager
def changing(model: Model) -> Iterator[None]:
    """The library may pack, mask or resize the model's weights within this."""
    native_model(model)  # Refuses what is no model.
    if not isinstance(model, nn.Module):
        yield
        return
    depthwise, mapped = depthwise_layers(model), list(filter(borrows_memory, model.parameters()))
    if mapped:
        detach_buffers(model)
    try:
        yield
    finally:
        follow_widths(depthwise)
        mark_weights(model)
        if any(map(is_packed, mapped)):
            let_go_of_checkpoint(model)
        _native.release_free_memory()


def describe_for_saving(native: _native.Model, model: nn.Module, path: Location) -> None:
    if os.fspath(path).endswith(".pt2"):
        raise BadInputError(
            "save writes a module as safetensors; SmashedModel.export writes a .pt2"
        )
    for name, text in description_of(model).items():
        native.attach(name, text)


def save(model: nn.Module, path: Location, attachments: Mapping[str, str] | None = None) -> None:
    """Writes the state dict as one safetensors file, in which packed weights stay packed."""
    native = native_model(model)
    for name, text in (attachments or {}).items():
        native.attach(name, text)
    describe_for_saving(native, model, path)
    _native.save(native, path)


def load(model: nn.Module, path: Location) -> dict[str, str]:
    """Loads a file into the model, and returns its attachments. An error changes nothing."""
    with changing(model):
        return _native.load(native_model(model), path)


def unpack(model: nn.Module) -> None:
    """Dequantizes every packed weight into an ordinary parameter."""
    with changing(model):
        _native.unpack(native_model(model))


def load_program(
    path: Location, method: str = "", device: str | torch.device = "cpu"
) -> _native.Program:
    """Opens a `.pt2` file, which then runs on the library's executor."""
    return _native.load_program(path, method, torch.device(device))


@contextmanager
def dequantized(model: nn.Module) -> Iterator[None]:
    """Puts ordinary parameters in the place of the compressed ones, for PyTorch to trace."""
    places = [
        (module, name, weight)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
        if _native.is_virtual(weight)
    ]
    unique = {id(weight): weight for _, _, weight in places}
    plain = {key: nn.Parameter(values_of(weight), False) for key, weight in unique.items()}
    try:
        for module, name, weight in places:
            setattr(module, name, plain[id(weight)])
        yield
    finally:
        for module, name, weight in places:
            setattr(module, name, weight)


def export(
    model: nn.Module,
    path: Location,
    example_inputs: Any,
    axes: Sequence[int] | None,
    attachments: Mapping[str, str],
) -> None:
    from torchsmash_tools.tracing import Positional, exported

    is_one = not isinstance(example_inputs, tuple | list)
    with evaluating(model), torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        example = batch_for(model, example_inputs if is_one else (example_inputs, None))
        network = model
        if example.arguments.by_name or is_from("diffusers", model):
            network = Positional(
                model, list(example.arguments.names), lambda output, _: tensors_in(output)
            )
        inputs = tuple(example.inputs)
        if axes is None:
            axes = (0,) if inputs[0].is_floating_point() else (0, 1)
        with dequantized(model):
            torch.export.save(
                exported(network, inputs, inputs, axes), floats := Path(folder, "floats.pt2")
            )
        weights = {
            name: weight
            for name, weight in network.named_parameters(remove_duplicate=False)
            if is_packed(weight)
        }
        _native.save_program_with(floats, weights, dict(attachments), path)
