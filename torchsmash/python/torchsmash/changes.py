"""Keeps a Python module consistent, and its memory small, when the library changes its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from . import _native
from .modules import Model, check_model, depthwise_layers, follow_widths
from .weights import is_packed, mark_weights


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


def attached_tensors(model: nn.Module) -> list[torch.Tensor]:
    """Returns the plain attributes and buffers that are part of an autograd graph."""
    members = (
        one for module in model.modules() for one in (vars(module) | module._buffers).values()
    )
    return [one for one in members if isinstance(one, torch.Tensor) and not one.is_leaf]


@contextmanager
def changing(model: Model) -> Iterator[None]:
    """The library may pack, mask or resize the model's weights within this."""
    check_model(model)
    if not isinstance(model, nn.Module):
        yield
        return
    depthwise, mapped = depthwise_layers(model), list(filter(borrows_memory, model.parameters()))
    if mapped:
        detach_buffers(model)
    attached = set(attached_tensors(model))
    try:
        yield
    finally:
        # Loss-aware calibration records a graph, which a cache that the model writes to would keep.
        for tensor in set(attached_tensors(model)) - attached:
            (tensor if tensor._base is None else tensor._base).detach_()
        follow_widths(depthwise)
        mark_weights(model)
        if any(map(is_packed, mapped)):
            let_go_of_checkpoint(model)
        _native.release_free_memory()
