"""Presents a `torch.nn.Module` to the library, as its tensors and a way to call it."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torchsmash_tools.outputs import task_outputs

from . import _native
from ._native import LayerKind, Program
from .errors import BadInputError

Model = nn.Module | Program
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
LAYER_KINDS: list[tuple[tuple[type[nn.Module], ...], LayerKind]] = [
    ((nn.Linear,), LayerKind.LINEAR),
    (
        (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
        LayerKind.TRANSPOSED_CONVOLUTION,
    ),
    ((nn.MultiheadAttention,), LayerKind.ATTENTION),
    ((nn.RNNBase, nn.RNNCellBase), LayerKind.RECURRENT),
    ((nn.LayerNorm, nn.RMSNorm), LayerKind.NORM),
]


@dataclasses.dataclass(frozen=True)
class Arguments:
    """How the tensors of a batch are passed to `forward`."""

    names: Sequence[str] = ()
    by_name: bool = False


UNNAMED = Arguments()


def layer_type(module: nn.Module) -> tuple[LayerKind, int]:
    """Returns the kind of layer, and its groups."""
    if isinstance(module, CONVOLUTIONS):
        return LayerKind.CONVOLUTION, module.groups
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        rewrites = module.max_norm is not None
        return LayerKind.RENORMALIZED_EMBEDDING if rewrites else LayerKind.EMBEDDING, 1
    if any(base.__name__ == "Conv1D" for base in type(module).__mro__):  # GPT-2's linear layer.
        return LayerKind.TRANSPOSED_LINEAR, 1
    kinds = (kind for types, kind in LAYER_KINDS if isinstance(module, types))
    return next(kinds, LayerKind.UNKNOWN), 1


def is_from(package: str, model: object) -> bool:
    return any(base.__module__.partition(".")[0] == package for base in type(model).__mro__)


def depthwise_layers(model: nn.Module) -> list[Any]:
    layers = (module for module in model.modules() if isinstance(module, CONVOLUTIONS))
    return [one for one in layers if 1 < one.groups == one.in_channels == one.out_channels]


def follow_widths(depthwise: list[Any]) -> None:
    """A depthwise convolution has as many groups as channels, also after those are pruned."""
    for layer in depthwise:
        layer.groups = layer.in_channels = layer.out_channels = len(layer.weight)


def tensors_in(output: Any) -> Any:
    """Returns the output in plain containers, and None for what is no result, such as a cache."""
    if isinstance(output, torch.Tensor):
        return output
    if hasattr(output, "_asdict"):
        output = output._asdict()
    elif dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    if isinstance(output, list | tuple):
        return tuple(map(tensors_in, output))
    if not isinstance(output, Mapping):
        return None
    if is_from("transformers", output):
        output = task_outputs(output) or output
    members = {str(key): tensors_in(member) for key, member in output.items()}
    return {key: member for key, member in members.items() if member is not None}


def check_model(model: Model) -> None:
    if isinstance(model, Program):
        return
    if is_from("torchsmash", model) and hasattr(model, "model"):
        raise TypeError("this takes the model itself, which is a SmashedModel's .model")
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"the model must be a torch.nn.Module or a Program, not a {type(model).__name__}"
        )
    if type(model).__module__.startswith("torch.jit"):
        raise BadInputError(
            "save a TorchScript module, and give that file to the torchsmash command"
        )
    for name, weight in model.named_parameters():
        if nn.parameter.is_lazy(weight) or weight.is_meta:
            raise BadInputError(
                f"{name!r} has no values: it is lazy, offloaded or on the meta device"
            )


def native_model(model: Model, arguments: Arguments = UNNAMED) -> _native.Model:
    check_model(model)
    if isinstance(model, Program):
        return _native.Model(model)
    takes_cache = "use_cache" in inspect.signature(model.forward).parameters
    settings = {"use_cache": False} if takes_cache and is_from("transformers", model) else {}
    depthwise = depthwise_layers(model)

    def call(tensors: list[torch.Tensor | None]) -> Any:
        follow_widths(depthwise)
        if arguments.by_name:
            pairs = zip(arguments.names, tensors, strict=True)
            return tensors_in(model(**{name: x for name, x in pairs if x is not None}, **settings))
        return tensors_in(model(*tensors, **settings))

    return _native.Model(model, layer_type, call, list(arguments.names))


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Enters eval mode through the model's own `train`, and then restores each module's mode."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    modes = [module.training for module in modules]
    try:
        if any(modes):
            modules[0].eval()
        yield
    finally:
        for module, mode in zip(modules, modes, strict=True):  # Parents come first.
            if module.training != mode:
                module.train(mode)
