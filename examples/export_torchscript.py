"""Traces a Hugging Face or timm model to TorchScript, and writes data for it to safetensors.

    python export_torchscript.py timm/resnet18.a1_in1k resnet.pt --data photos/

It is torchsmash_tools.export for TorchScript, and needs a PyTorch before 2.16.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch

# The Python package's tools, from the checkout unless the package is installed.
sys.path.append(str(Path(__file__).resolve().parents[1] / "torchsmash" / "python"))

from torchsmash_tools.metric_networks import Resized, examples_for, network_for
from torchsmash_tools.recipes import Recipe, prepared, run_command


def trace(recipe: Recipe, freeze: bool) -> Any:
    traced = torch.jit.trace(recipe.network, recipe.example(2, 16), check_trace=False, strict=False)
    if freeze:
        traced = torch.jit.freeze(traced)
    # A trace can bake in a size, and is then wrong for all others.
    inputs = recipe.example(1, 23)
    torch.testing.assert_close(traced(*inputs), recipe.network(*inputs), rtol=1e-3, atol=1e-2)
    return traced


def trace_metric_network(kind: str, name: str) -> Any:
    network = network_for(kind, name).eval()
    for path, module in list(network.named_modules()):
        if isinstance(module, Resized):  # A trace of it would bake in the example's shape.
            network.set_submodule(path, torch.jit.script(module))
    traced = torch.jit.trace_module(network, examples_for(kind, network, 2, 96), check_trace=False)
    for method, inputs in examples_for(kind, network, 3, 131).items():
        ours, theirs = (getattr(module, method)(*inputs) for module in (traced, network))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    return traced


def export(arguments: argparse.Namespace) -> None:
    if torch.__version__ >= "2.16":
        raise SystemExit("this PyTorch cannot write TorchScript; use torchsmash_tools.export")
    if arguments.metric_network:
        trace_metric_network(arguments.metric_network, arguments.model).save(arguments.output)
        return
    recipe, extra_files = prepared(arguments)
    trace(recipe, arguments.freeze).save(arguments.output, _extra_files=extra_files)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--freeze", action="store_true", help="make the weights constants")
    run_command(parser, export)
