"""Turns a model into a function of tensors, and that into an exported program."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.fx.experimental._config as shape_config
from torch.export import ExportedProgram

from .outputs import task_outputs

Tensors = dict[str, torch.Tensor]
Pick = Callable[[Any, Tensors], Any]  # From a model's outputs and its inputs.
CAUSAL = ("ForCausalLM", "LMHeadModel")


Inputs = tuple[torch.Tensor, ...]


class Positional(torch.nn.Module):
    """Takes positional tensors, and returns what `pick` takes from the model's outputs."""

    def __init__(self, model: Any, names: list[str], pick: Pick | None = None) -> None:
        super().__init__()
        self.model, self.names, self.pick = model, names, pick or pick_for(model)
        takes_cache = "use_cache" in inspect.signature(model.forward).parameters
        self.settings = {"use_cache": False} if takes_cache else {}

    def forward(self, *tensors: torch.Tensor) -> Any:
        inputs = dict(zip(self.names, tensors, strict=True))
        return self.pick(self.model(**inputs, **self.settings), inputs)


def first_output(outputs: Any, _inputs: Tensors) -> Any:
    return outputs[0]


def head_outputs(outputs: Any, _inputs: Tensors) -> Tensors:
    return task_outputs(outputs)


def pick_for(model: Any) -> Pick:
    """A task's outputs keep their names, which tell torchsmash that they are logits."""
    name = type(model).__name__
    has_one_tensor = "For" not in name or name.endswith(("ForImageClassification", *CAUSAL))
    return first_output if has_one_tensor else head_outputs


def name_arguments(network: torch.nn.Module, names: Sequence[str]) -> None:
    """Gives a `forward` that takes `*tensors` the signature from which export takes their names."""
    call = network.forward

    def forward(*tensors: torch.Tensor) -> Any:
        return call(*tensors)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    forward.__dict__["__signature__"] = signature
    network.forward = forward


def check_equal(program: ExportedProgram, network: torch.nn.Module, inputs: Inputs) -> None:
    torch.testing.assert_close(program.module()(*inputs), network(*inputs), rtol=1e-3, atol=1e-2)


def allow_size_one(
    program: ExportedProgram, network: torch.nn.Module, example: Inputs, axis: int
) -> None:
    """Reasoning about strides and masks rules out a size of 1, where the graph is often right."""
    guards = program._guards_code
    needs_two = re.compile(rf"L\S+\.size\(\)\[{axis}\] (>|!=) 1")
    if not any(map(needs_two.fullmatch, guards)):
        return
    program._guards_code = [guard for guard in guards if not needs_two.fullmatch(guard)]
    try:
        for size in {x.shape[axis : axis + 1] for x in example if axis < x.dim()}:
            ones = (
                x.narrow(axis, 0, 1) if x.shape[axis : axis + 1] == size else x for x in example
            )
            check_equal(program, network, tuple(x.contiguous() for x in ones))
    except (AssertionError, IndexError, RuntimeError, ValueError):
        program._guards_code = guards


def exported(
    network: torch.nn.Module, example: Inputs, other: Inputs, axes: Sequence[int]
) -> ExportedProgram:
    """Exports with dynamic `axes`, and checks the result on the `other` inputs."""
    if isinstance(network, Positional):
        name_arguments(network, network.names)
    example = tuple(x.clone(memory_format=torch.contiguous_format) for x in example)
    sizes = torch.export.ShapesCollection()
    for x in example:
        sizes[x] = dict.fromkeys([axis for axis in axes if axis < x.dim()], torch.export.Dim.AUTO)
    # Otherwise the program may assume that no size is 1.
    with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        program = torch.export.export(network, example, dynamic_shapes=sizes)
    for axis in axes:
        allow_size_one(program, network, example, axis)
    check_equal(program, network, other)
    # The file holds the example, of which PyTorch reads only the structure.
    program.example_inputs = (tuple(x.new_zeros(()).expand(x.shape) for x in example), {})
    return program
