"""Imports the Python package from the build, or skips the test file that asks for it."""

import os
import sys
from pathlib import Path

import pytest
from torch import nn

BUILD = Path(os.environ.get("TORCHSMASH_BIN", Path(__file__).parents[2] / "build" / "bin")).parent
PACKAGES = BUILD / "python"
if not PACKAGES.exists():
    pytest.skip("this build has no Python package; make with-python", allow_module_level=True)
sys.path.insert(0, str(PACKAGES))

import torchsmash  # noqa: E402

__all__ = ["PACKAGES", "Classifier", "mlp", "sqnr", "torchsmash"]


class Classifier(nn.Module):
    """The twin of examples/classifier.h."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(5000, 256)
        self.hidden = nn.Linear(256, 1024)
        self.head = nn.Linear(1024, 10)

    def forward(self, ids):
        return self.head(self.hidden(self.words(ids).mean(1)).relu())


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(), nn.Linear(128, 64)).eval()


def sqnr(actual, expected):
    return float(20 * (expected.norm() / (actual - expected).norm()).log10())
