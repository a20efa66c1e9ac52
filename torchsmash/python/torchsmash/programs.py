"""Writes and opens `.pt2` programs."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import _native
from .batches import example_for
from .modules import evaluating, is_from, tensors_in
from .serialization import Location
from .weights import is_packed, values_of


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

    with evaluating(model), torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        example = example_for(model, example_inputs)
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
