"""Sorts a batch, in any of Python's usual forms, into a model's inputs and their labels."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ._native import Program
from .errors import BadInputError
from .modules import Arguments, Model

IGNORED_LABEL = -100
LABEL_KEYS = ("labels", "label")


@dataclass
class Batch:
    arguments: Arguments
    inputs: list[torch.Tensor]
    labels: torch.Tensor | None

    @property
    def samples(self) -> int:
        return len(self.inputs[0]) if self.inputs and self.inputs[0].dim() > 0 else 1

    def copy_of_first(self, count: int) -> "Batch":
        def copied(tensor: torch.Tensor) -> torch.Tensor:
            is_cut = count < self.samples and tensor.shape[:1] == (self.samples,)
            return (tensor[:count] if is_cut else tensor).clone()

        labels = None if self.labels is None else copied(self.labels)
        return Batch(self.arguments, list(map(copied, self.inputs)), labels)


def generates(model: Any) -> bool:
    return hasattr(model, "can_generate") and bool(model.can_generate())


def is_encoder_decoder(model: Any) -> bool:
    """DETR's config says so too, but its decoder reads no tokens."""
    return generates(model) and bool(model.config.is_encoder_decoder)


def is_causal(model: Any) -> bool:
    return generates(model) and not is_encoder_decoder(model)


def parameters_of(model: Model) -> tuple[list[str], int]:
    """Returns the names of the model's arguments, and how many of them are required."""
    if isinstance(model, Program):
        return model.input_names(), len(model.input_names())
    every = inspect.signature(model.forward).parameters.values()
    named = [one for one in every if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    return [one.name for one in named], sum(one.default is one.empty for one in named)


def without_labels(model: Model, items: tuple[Any, ...]) -> tuple[Any, Any]:
    """The item after those that `forward` requires is the labels."""
    names, required = parameters_of(model)
    if len(items) == 2 and isinstance(items[0], Mapping | tuple | list):
        return items[0], items[1]
    if len(items) <= max(required, 1):
        return items, None
    last = as_tensor(items[-1], f"item {len(items) - 1}")
    may_be_mask = (
        any("mask" in name for name in names[required:])
        and last.dim() > 1
        and bool(((last == 0) | (last == 1)).all())
    )
    if len(items) > max(required, 1) + 1 or may_be_mask:
        raise BadInputError(
            f"a batch of {len(items)} items does not show which are inputs; pass dicts with the "
            "names of forward's arguments, and any labels under 'labels'"
        )
    return items[:-1], items[-1]


def as_tensor(value: Any, name: str) -> torch.Tensor:
    try:
        return torch.as_tensor(value)
    except (RuntimeError, TypeError, ValueError):
        raise BadInputError(
            f"{name} in a batch must be a tensor, not a {type(value).__name__}"
        ) from None


def decoder_inputs(model: Any, inputs: dict[str, torch.Tensor], labels: Any) -> torch.Tensor:
    """The decoder reads the labels, or else what the model itself generates."""
    if labels is None:
        placed = {name: tensor.to(model.device) for name, tensor in inputs.items()}
        generated = model.generate(
            **placed, max_new_tokens=48, do_sample=False, num_beams=1, return_dict_in_generate=True
        )
        sequences: torch.Tensor = generated["sequences"].cpu()
        return sequences
    shifted: torch.Tensor = labels.roll(1, 1)
    shifted[:, 0] = model.config.decoder_start_token_id
    return shifted.masked_fill(shifted == IGNORED_LABEL, model.config.pad_token_id)


def next_tokens(labels: torch.Tensor) -> torch.Tensor:
    """transformers shifts a causal model's labels in its loss, but metrics take them shifted."""
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)


def takes_any_name(model: Model) -> bool:
    """The models of transformers say so too, but only for settings."""
    if isinstance(model, Program) or hasattr(model, "main_input_name"):
        return False
    every = inspect.signature(model.forward).parameters.values()
    return any(one.kind == one.VAR_KEYWORD for one in every)


def repeats(labels: torch.Tensor, ids: Any) -> bool:
    is_alike = isinstance(ids, torch.Tensor) and ids.shape == labels.shape
    return is_alike and bool(((labels == ids) | (labels == IGNORED_LABEL)).all())


def named_batch(model: Model, items: Mapping[str, Any], labels: Any) -> Batch:
    names, required = parameters_of(model)
    key = next((key for key in LABEL_KEYS if key in items and key not in names[:required]), None)
    if key is not None:
        labels = as_tensor(items[key], repr(key))
    if is_causal(model) and labels is not None and (key or repeats(labels, items.get("input_ids"))):
        labels = next_tokens(labels)
    # A dataset has other columns too, such as ids and the raw text.
    takes_all = takes_any_name(model) or not set(names) & set(items)
    inputs = {
        name: as_tensor(value, repr(name))
        for name, value in items.items()
        if name != key and value is not None and (name in names or takes_all)
    }
    if is_encoder_decoder(model) and "decoder_input_ids" not in inputs:
        inputs["decoder_input_ids"] = decoder_inputs(model, inputs, labels)
    if isinstance(model, Program) and set(inputs) != set(names):
        raise BadInputError(
            f"a batch has {', '.join(items)}, but the program takes {', '.join(names)}"
        )
    order = [name for name in names if name in inputs] + sorted(set(inputs) - set(names))
    return Batch(Arguments(order, by_name=True), [inputs[name] for name in order], labels)


def batch_for(model: Model, given: Any) -> Batch:
    """`given` is a tensor, a dict of arguments, or a tuple of arguments that may end in labels."""
    inputs, labels = given, None
    if isinstance(given, tuple | list):
        inputs, labels = without_labels(model, tuple(given))
    elif not isinstance(given, Mapping):
        inputs = (given,)
    labels = None if labels is None else as_tensor(labels, "the labels")
    if not isinstance(inputs, Mapping) and len(inputs) == 1:
        if isinstance(inputs[0], Mapping):
            inputs = inputs[0]
        elif hasattr(model, "main_input_name"):
            inputs = {model.main_input_name: inputs[0]}
    if isinstance(inputs, Mapping):
        return named_batch(model, inputs, labels)
    tensors = [as_tensor(value, f"item {i}") for i, value in enumerate(inputs)]
    return Batch(Arguments(parameters_of(model)[0][: len(tensors)]), tensors, labels)


def example_for(model: Model, inputs: Any) -> Batch:
    """Example inputs are a batch in which no item is the labels."""
    return batch_for(model, (inputs, None) if isinstance(inputs, tuple | list) else inputs)
