"""The part of a transformers model's output that its users read."""

from collections.abc import Mapping
from typing import Any


def task_outputs(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the hidden states. A model without a task head has nothing else."""
    return {key: one for key, one in outputs.items() if "logits" in key or key.startswith("pred")}
