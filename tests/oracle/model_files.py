"""What the tests of .pt2 and TorchScript files share."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import torch
from torch import nn

EXACT = "rtn:bits=8,activations=float"


SCRIPT_FORMS = ["traced", "scripted", "frozen"]
PROGRAM_FORMS = ["exported", "decomposed"]
FORMS = SCRIPT_FORMS + PROGRAM_FORMS


def run_exporter(kind, *arguments):
    """From the checkout, without the compiled package."""
    root = Path(__file__).parents[2]
    program, settings = [root / "examples" / "export_torchscript.py"], {}
    if kind == "pt2":
        program = ["-m", "torchsmash_tools.export"]
        settings = {"PYTHONPATH": str(root / "torchsmash" / "python")}
    subprocess.run([sys.executable, *program, *arguments], env=os.environ | settings, check=True)


class Exported:
    """Saves as a script does."""

    def __init__(self, program):
        self.program = program

    def save(self, path, _extra_files=None):
        with open(path, "wb") as file:
            torch.export.save(self.program, file, extra_files=_extra_files)


def export(model, *inputs, **options):
    """All sizes of the inputs are dynamic unless the model or `options` fix them."""
    sizes = tuple(dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO) for x in inputs)
    return torch.export.export(model, inputs, **{"dynamic_shapes": sizes} | options)


def capture(model, form, *inputs):
    model.eval()
    if form in PROGRAM_FORMS:
        program = export(model, *inputs)
        return Exported(program if form == "exported" else program.run_decompositions())
    script = torch.jit.script(model) if form == "scripted" else torch.jit.trace(model, inputs)
    return torch.jit.freeze(script) if form == "frozen" else script


def load_stock(path):
    """Opens either kind of file with PyTorch alone."""
    if not any(name.endswith("/archive_format") for name in zipfile.ZipFile(path).namelist()):
        return torch.jit.load(path)
    with open(path, "rb") as file:
        return torch.export.load(file).module()


def cosine(a, b):
    return torch.cosine_similarity(a.double().flatten(), b.double().flatten(), dim=0).item()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(512, 64)
        self.positions = nn.Parameter(torch.randn(1, 32, 64))
        self.turned = nn.Parameter(torch.randn(64, 64) * torch.logspace(-3, 0, 64))
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))
        self.head = nn.Linear(64, 512, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("mask", torch.full((32, 64), -1e9).triu(60))

    def forward(self, ids):
        x = self.table(ids) + self.positions[:, : ids.size(1)]
        x = (x + self.mask[: ids.size(1)]).relu() @ self.turned
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x)
