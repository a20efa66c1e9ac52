"""Exports a Hugging Face or timm model to a .pt2 program, and data for it to safetensors.

    python export_pt2.py timm/resnet18.a1_in1k resnet.pt2 --data photos/
    torchsmash smash resnet.pt2 -o small.pt2
    torchsmash eval resnet.pt2 small.pt2 --data photos/

The batch size and the length are dynamic. With --metric-network it writes a network for fid, cmmd,
clip_score, lpips or arniqa instead.

It needs torch and transformers, for images also pillow and torchvision, timm for its models, and
torchmetrics for LPIPS and ARNIQA.
"""

import argparse
import inspect
import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.fx.experimental._config as shape_config
from metric_networks import Wrapped, examples_for, network_for
from model_recipes import Positional, prepared, run_command
from torch.export.pt2_archive._package import package_pt2

Inputs = tuple[torch.Tensor, ...]


def name_arguments(network: torch.nn.Module, names: Sequence[str]) -> None:
    """Gives a `forward` that takes `*tensors` the signature from which export takes their names."""
    call = network.forward

    def forward(*tensors: torch.Tensor) -> Any:
        return call(*tensors)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    forward.__dict__["__signature__"] = signature
    network.forward = forward


def exported(
    network: torch.nn.Module, example: Inputs, other: Inputs, axes: Sequence[int]
) -> torch.export.ExportedProgram:
    """Exports with dynamic `axes`, and checks the result on the `other` inputs."""
    expected = network(*other)
    if isinstance(network, Positional):
        name_arguments(network, network.names)
    example = tuple(x.clone(memory_format=torch.contiguous_format) for x in example)
    sizes = torch.export.ShapesCollection()
    for x in example:
        sizes[x] = dict.fromkeys([axis for axis in axes if axis < x.dim()], torch.export.Dim.AUTO)
    # Otherwise the program may assume that no size is 1.
    with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        program = torch.export.export(network, example, dynamic_shapes=sizes)
    # Reasoning about strides can still rule out a batch of 1. The check below tries that.
    needs_two = re.compile(r"L\S+\.size\(\)\[0\] (>|!=) 1")
    if len(other[0]) == 1:
        program._guards_code = [g for g in program._guards_code if not needs_two.fullmatch(g)]
    torch.testing.assert_close(program.module()(*other), expected, rtol=1e-3, atol=1e-2)
    # The file holds the example, of which PyTorch reads only the structure.
    program.example_inputs = (tuple(x.new_zeros(()).expand(x.shape) for x in example), {})
    return program


def export_metric_network(arguments: argparse.Namespace) -> None:
    kind = arguments.metric_network
    network = network_for(kind, arguments.model).eval()
    examples, others = examples_for(kind, network, 2, 96), examples_for(kind, network, 1, 131)
    programs = {"model": exported(network, examples["forward"], others["forward"], (0, 2, 3))}
    if "encode_text" in examples:
        text = Wrapped(network, lambda clip, ids: clip.encode_text(ids))
        programs["encode_text"] = exported(
            text, examples["encode_text"], others["encode_text"], (0, 1)
        )
    with arguments.output.open("wb") as file:
        package_pt2(file, exported_programs=programs)


def export(arguments: argparse.Namespace) -> None:
    if arguments.metric_network:
        export_metric_network(arguments)
        return
    recipe, extra_files = prepared(arguments)
    program = exported(
        recipe.network, recipe.example(2, 16), recipe.example(1, 23), recipe.dynamic_axes
    )
    torch.export.save(program, arguments.output, extra_files=extra_files)


if __name__ == "__main__":
    run_command(argparse.ArgumentParser(description=__doc__.splitlines()[0]), export)
