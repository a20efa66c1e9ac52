"""The data sparsifiers and their schedulers, as in torch.ao."""

import copyreg
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from . import _native
from ._native import SparsifierState
from .changes import changing
from .errors import BadInputError
from .modules import native_model
from .pickling import bytes_from, read_with
from .weights import marked

Data = torch.Tensor | nn.Embedding | nn.EmbeddingBag


def state_from(stored: bytes) -> SparsifierState:
    return read_with(SparsifierState.load, stored)


copyreg.pickle(SparsifierState, lambda state: (state_from, (bytes_from(state.save),)))


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """The garbage collector cannot see a cycle that passes through the library."""
    reference: Any = weakref.WeakMethod(method)
    return lambda *arguments: reference()(*arguments)


class BaseDataSparsifier:
    """Keeps a pruning mask for each of some named tensors. A subclass overrides `update_mask`."""

    def __init__(self, data_list: Iterable[tuple[str, Data]] = (), **defaults: Any) -> None:
        self._start(_native.Sparsifier(defaults, weakly(self._update)), data_list)

    def _start(self, native: _native.Sparsifier, data_list: Iterable[tuple[str, Data]]) -> None:
        self._native = native
        self._weights: list[torch.Tensor] = []
        for name, data in data_list:
            self.add_data(name, data)

    def _update(self, name: str, data: torch.Tensor, config: dict[str, Any]) -> None:
        self.update_mask(name, data, **config)

    def update_mask(self, name: str, data: torch.Tensor, **config: Any) -> None:
        """Changes the item's mask, through `get_mask` or `set_mask`. `data` is unmasked."""
        raise NotImplementedError

    def add_data(
        self,
        name: str,
        data: Data,
        *,
        reuse_mask: bool = True,
        mask: torch.Tensor | None = None,
        **config: Any,
    ) -> None:
        """Adds an item. `data` is unchanged until `squash_mask`."""
        tensor = data if isinstance(data, torch.Tensor) else data.weight
        self._native.add_data(name, tensor, config, reuse_mask, mask)

    def add_module(
        self,
        model: nn.Module,
        include: Sequence[str] | str = (),
        exclude: Sequence[str] | str = (),
        **config: Any,
    ) -> list[str]:
        """Adds the weights that `smash` would select. The model trains under their masks."""
        globs = [[one] if isinstance(one, str) else list(one) for one in (include, exclude)]
        with changing(model):
            names = self._native.add_module(native_model(model), globs[0], globs[1], config)
        self._weights += map(model.get_parameter, names)
        return names

    def remove_data(self, name: str) -> None:
        self._native.remove_data(name)

    def names(self) -> list[str]:
        return self._native.names()

    def get_data(self, name: str, return_original: bool = True) -> torch.Tensor:
        return self._native.get_data(name, return_original)

    def get_mask(self, name: str) -> torch.Tensor:
        """Returns the live mask, which is false where the data is pruned."""
        return self._native.get_mask(name)

    def set_mask(self, name: str, mask: torch.Tensor) -> None:
        self._native.set_mask(name, mask)

    def get_config(self, name: str) -> dict[str, Any]:
        return self._native.config(name)

    def set_config(self, name: str, **config: Any) -> None:
        self._native.update_config(name, config)

    def step(self) -> None:
        self._native.step()

    def enable_mask_update(self, enabled: bool) -> None:
        self._native.enable_mask_update(enabled)

    def squash_mask(
        self, names: Sequence[str] | None = None, leave_parametrized: bool = True
    ) -> None:
        """Writes the zeros into the tensors, or without `leave_parametrized` discards the masks."""
        self._native.squash_mask(self.names() if names is None else names, leave_parametrized)
        for weight in self._weights:
            marked(weight)

    def state_dict(self) -> SparsifierState:
        return self._native.state_dict()

    def load_state_dict(self, state: SparsifierState, strict: bool = True) -> None:
        self._native.load_state_dict(state, strict)


class DataNormSparsifier(BaseDataSparsifier):
    """Prunes the blocks with the lowest mean magnitude ("L1") or mean square ("L2")."""

    def __init__(
        self,
        data_list: Iterable[tuple[str, Data]] = (),
        sparsity_level: float = 0.5,
        sparse_block_shape: tuple[int, int] = (1, 4),
        zeros_per_block: int | None = None,
        norm: str = "L1",
    ) -> None:
        if norm.upper() not in ("L1", "L2"):
            raise BadInputError(f"norm must be L1 or L2, not {norm!r}")
        is_l2 = norm.upper() == "L2"
        self._start(
            _native.Sparsifier(sparsity_level, sparse_block_shape, zeros_per_block, is_l2),
            data_list,
        )


class BaseDataScheduler:
    """Schedules one number in the configs of a sparsifier's items.

    A subclass overrides `get_schedule_param`, which this constructor already calls for epoch 0.
    """

    def __init__(self, sparsifier: BaseDataSparsifier, schedule_param: str) -> None:
        self._sparsifier = sparsifier
        self._native = _native.Scheduler(
            sparsifier._native, schedule_param, weakly(self.get_schedule_param)
        )

    def get_schedule_param(self, name: str, base: float, epoch: int) -> float:
        """Returns the value in `epoch` for an item whose config had `base` before the schedule."""
        raise NotImplementedError

    def step(self) -> None:
        self._native.step()

    @property
    def last_epoch(self) -> int:
        return self._native.last_epoch()

    def get_last_param(self) -> dict[str, float]:
        return self._native.get_last_param()

    def state_dict(self) -> dict[str, Any]:
        return self._native.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._native.load_state_dict(state)


class CubicDataScheduler(BaseDataScheduler):
    """Gradual pruning: raises `sparsity_level` fast at first and slowly at the end."""

    def __init__(
        self,
        sparsifier: BaseDataSparsifier,
        initial_level: float = 0,
        begin: int = 0,
        steps: int = 1000,
    ) -> None:
        self._sparsifier = sparsifier
        self._native = _native.Scheduler(sparsifier._native, initial_level, begin, steps)


class LambdaDataScheduler(BaseDataScheduler):
    """Sets each value to `base * factor(epoch)`."""

    def __init__(
        self,
        sparsifier: BaseDataSparsifier,
        factor: Callable[[int], float],
        schedule_param: str = "sparsity_level",
    ) -> None:
        self._factor = factor
        super().__init__(sparsifier, schedule_param)

    def get_schedule_param(self, name: str, base: float, epoch: int) -> float:
        return base * self._factor(epoch)
