"""Exports a Hugging Face or timm model to a .pt2 program, and data for it to safetensors.

    python -m torchsmash_tools.export timm/resnet18.a1_in1k resnet.pt2 --data photos/
    torchsmash smash resnet.pt2 -o small.pt2
    torchsmash eval resnet.pt2 small.pt2 --data photos/

The batch size and the length are dynamic. With --metric-network it writes a network for fid, cmmd,
clip_score, lpips or arniqa instead.

It needs torch and transformers, for images also pillow and torchvision, timm for its models, and
torchmetrics for LPIPS and ARNIQA.
"""

import argparse

import torch
from torch.export.pt2_archive._package import package_pt2

from .tracing import exported

try:
    from .metric_networks import Wrapped, examples_for, network_for
    from .recipes import prepared, run_command
except ModuleNotFoundError as missing:
    print(f"exporting a model needs the package {missing.name}; install it with pip")
    raise SystemExit(1) from None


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
