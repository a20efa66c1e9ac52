"""Prunes and quantizes PyTorch models in place, and measures what that costs."""

import torch  # It loads the libraries that the extension links.
from torchsmash_tools.versions import check_torch

check_torch(torch.__version__)

from ._native import Evaluation, MetricResult, Program, SmashReport, SparsifierState
from .compression import SmashedModel, inspect, preview, smash
from .config import SmashConfig
from .data import DataModule
from .errors import BadInputError, BudgetError, Error, SystemFailureError
from .evaluation import BaseMetric, EvaluationAgent, MeanMetric, StatefulMetric, Task
from .pretrained import from_pretrained
from .programs import load_program
from .serialization import load, save, unpack
from .sparsity import (
    BaseDataScheduler,
    BaseDataSparsifier,
    CubicDataScheduler,
    DataNormSparsifier,
    LambdaDataScheduler,
)
from .weights import dense, is_packed

__all__ = [
    "BadInputError", "BaseDataScheduler", "BaseDataSparsifier", "BaseMetric", "BudgetError",
    "CubicDataScheduler", "DataModule", "DataNormSparsifier", "Error", "Evaluation",
    "EvaluationAgent", "LambdaDataScheduler", "MeanMetric", "MetricResult", "Program",
    "SmashConfig", "SmashReport", "SmashedModel", "SparsifierState", "StatefulMetric",
    "SystemFailureError", "Task", "dense", "from_pretrained", "inspect", "is_packed", "load",
    "load_program", "preview", "save", "smash", "unpack",
]  # fmt: skip
