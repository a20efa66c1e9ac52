"""Measures models with the library's metrics, and with metrics that are written in Python."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch

from . import _native
from .compression import SmashedModel
from .data import DataModule, data_from
from .errors import BadInputError
from .modules import Arguments, Model, check_model, evaluating, native_model
from .progress import Progress, Reporter


class Metric:
    """A metric derives from one of this class's three subclasses, and sets these attributes."""

    name = ""  # By default the name of its class.
    unit = ""
    higher_is_better = False
    needs_data = True

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__


class BaseMetric(Metric, ABC):
    """A metric that inspects or runs the model on its own, in eval mode without gradients."""

    needs_data = False

    @abstractmethod
    def compute(self, model: Any, data: DataModule | None) -> float: ...


class StatefulMetric(Metric, ABC):
    """A metric that is updated with every batch of the agent's single pass over the data.

    `call_type` names the arguments of `update`: `x` is the first input, `y` the output and `gt` the
    labels. `pairwise_y_gt` passes the first model's output, and then this model's.
    """

    call_type = "y_gt"

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def update(self, first: torch.Tensor, second: Any) -> None: ...

    @abstractmethod
    def compute(self) -> float: ...


class MeanMetric(Metric, ABC):
    """A metric that averages a score over all samples, and reports its standard error."""

    call_type = "y_gt"

    @abstractmethod
    def score(self, first: torch.Tensor, second: Any) -> torch.Tensor:
        """Returns one or more values for each sample, with the samples along the first axis."""


Request = str | BaseMetric | StatefulMetric | MeanMetric


class Task:
    """Names the metrics, as in "accuracy:k=5" or as objects, and the data to compute them on."""

    def __init__(self, metrics: Request | Iterable[Request], data: Any = None) -> None:
        self.metrics = [metrics] if isinstance(metrics, Request) else list(metrics)
        self.data = None if data is None else data_from(data)
        if not self.metrics:
            raise BadInputError("a task needs a metric")
        for metric in self.metrics:
            if not isinstance(metric, Request):
                raise TypeError(f"{metric!r} is neither a metric's name nor a metric object")


class EvaluationAgent:
    """Evaluates models one after another, in eval mode, and leaves them unchanged.

    The first model is the reference for pairwise metrics. Its outputs are cached, so it may be
    compressed in place afterwards.
    """

    def __init__(self, task: Task, progress: Progress = True) -> None:
        self._task, self._show = task, Reporter(progress)
        self._native: _native.EvaluationAgent | None = None
        self._arguments = Arguments()
        self._current: list[Model] = []  # Holds the model while it is evaluated.

    def evaluate(
        self,
        model: Model | SmashedModel,
        *,
        name: str = "",
        output: str = "",
        class_axis: int | None = None,
    ) -> _native.Evaluation:
        """`output` is the key or index of what to score: by default "logits", or the first."""
        model = model.model if isinstance(model, SmashedModel) else model
        check_model(model)
        with self._show, evaluating(model):
            self._native = self._native or self._start(model)
            native = native_model(model, self._arguments)
            native.set_name(name)
            native.select_output(output)
            native.set_class_axis(class_axis)
            self._current.append(model)
            try:
                return self._native.evaluate(native)
            finally:
                self._current.clear()

    def _start(self, first: Model) -> _native.EvaluationAgent:
        data, current, batches = self._task.data, self._current, None

        def request_of(metric: Request) -> str | _native.Metric:
            if isinstance(metric, BaseMetric):
                return _native.base_metric(metric, lambda: metric.compute(current[0], data))
            if isinstance(metric, StatefulMetric):
                return _native.stateful_metric(metric)
            return _native.mean_metric(metric) if isinstance(metric, MeanMetric) else metric

        if data is not None:
            batches, self._arguments = data.resolve(first, False, self._show)
        return _native.EvaluationAgent(
            list(map(request_of, self._task.metrics)), batches, self._show
        )
