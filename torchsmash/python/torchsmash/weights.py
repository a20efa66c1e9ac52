"""Makes packed and masked parameters behave in Python.

Operators reach such a weight through the dispatcher. What reads a tensor's memory directly does
not: printing, NumPy, pickling and the writers of state dicts.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._subclasses import UnsupportedFakeTensorException

from . import _native
from .errors import BadInputError
from .modules import native_model
from .pickling import bytes_from, read_with

# Each of these can return a tensor that is still packed, or a view of one.
VIEWS = [
    "__getitem__", "bfloat16", "clone", "contiguous", "cpu", "detach", "double", "flatten", "float",
    "half", "narrow", "permute", "reshape", "squeeze", "t", "to", "transpose", "unsqueeze",
    "view",
]  # fmt: skip


def is_packed(weight: torch.Tensor) -> bool:
    return _native.is_packed(weight)


def dense(weight: torch.Tensor) -> torch.Tensor:
    """Returns the values of a packed or masked weight as an ordinary tensor."""
    return _native.dense(weight)


def values_of(weight: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return torch.Tensor.detach(dense(weight))


class CompressedTensor(torch.Tensor):
    """The Python type of a weight that is packed or masked, and of its views."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        kind = "Packed" if is_packed(self) else "Compressed"
        return f"{kind} {values_of(self)!r}"

    def numpy(self, *, force: bool = False) -> Any:
        values = values_of(self).numpy(force=force)
        values.flags.writeable = False  # A write would not reach the weight.
        return values

    def tolist(self) -> Any:
        return values_of(self).tolist()

    def untyped_storage(self) -> torch.UntypedStorage:
        """PyTorch's tracers ask for this. On this exception `torch.compile` breaks its graph."""
        if is_packed(self) or isinstance(self, nn.Parameter):
            raise UnsupportedFakeTensorException(
                "a packed or masked weight cannot be read from its storage; use torchsmash.dense, "
                "or for a program SmashedModel.export"
            )
        return super().untyped_storage()

    @property
    def data(self) -> torch.Tensor:
        return marked(torch.Tensor.data.__get__(self))  # type: ignore[attr-defined]

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        torch.Tensor.data.__set__(self, values)  # type: ignore[attr-defined]

    @property
    def T(self) -> torch.Tensor:  # type: ignore[override]
        return marked(torch.Tensor.T.__get__(self))  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        """A packed weight is read-only, so the copy shares its memory."""
        with torch.no_grad():
            copy = torch.Tensor.clone(self)
        if isinstance(self, nn.Parameter):
            copy = nn.Parameter(copy, self.requires_grad)
        return marked(memo.setdefault(id(self), copy))

    def __reduce_ex__(self, protocol: Any) -> Any:
        is_parameter = isinstance(self, nn.Parameter)
        if not is_packed(self):
            values = values_of(self)
            plain = nn.Parameter(values, self.requires_grad) if is_parameter else values
            return plain.__reduce_ex__(protocol)
        stored = bytes_from(lambda file: _native.save(holder_of(self), file))
        return unpickled, (stored, self.shape, self.dtype, is_parameter)


class CompressedParameter(CompressedTensor, nn.Parameter):
    pass


def marking(method: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *arguments, **named: marked(method(*arguments, **named))


for view in VIEWS:
    setattr(CompressedTensor, view, marking(getattr(torch.Tensor, view)))

MARKED = {torch.Tensor: CompressedTensor, nn.Parameter: CompressedParameter}
UNMARKED = {compressed: plain for plain, compressed in MARKED.items()}


def marked(tensor: torch.Tensor) -> torch.Tensor:
    """Gives the tensor, in place, the type that suits its contents."""
    types: Any = MARKED if _native.is_virtual(tensor) else UNMARKED
    if type(tensor) in types:
        tensor.__class__ = types[type(tensor)]
    return tensor


def holder_of(weight: torch.Tensor) -> _native.Model:
    holder = nn.Module()
    holder.register_buffer("weight", weight)
    return native_model(holder)


def unpickled(stored: bytes, shape: torch.Size, dtype: torch.dtype, is_parameter: bool) -> Any:
    weight = torch.empty(shape, dtype=dtype, device="cpu")
    if is_parameter:
        weight = nn.Parameter(weight)
    read_with(lambda file: _native.load(holder_of(weight), file), stored)
    return marked(weight)


# By the ids of a state dict and of a weight, so that tied weights stay tied in it.
DEQUANTIZED = weakref.WeakValueDictionary[tuple[int, int], torch.Tensor]()


def dequantize_state(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """Puts ordinary tensors into a state dict, which its readers take to have memory."""
    for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
        # With `keep_vars`, the caller has asked for the parameter itself.
        if not is_packed(weight) or state.get(prefix + name, weight) is weight:
            continue
        _native.check_can_unpack(weight, repr(prefix + name))
        values = DEQUANTIZED.get((id(state), id(weight)))
        if values is None or not any(values is other for other in state.values()):
            values = DEQUANTIZED[id(state), id(weight)] = values_of(weight)
        state[prefix + name] = values


def refuse_to_load(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any
) -> None:
    """PyTorch would fail at the first packed weight, after it has overwritten other tensors."""
    for name, weight in module.named_parameters(remove_duplicate=False):
        if (
            is_packed(weight)
            and prefix + name in state
            and not metadata.get("assign_to_params_buffers")
        ):
            raise BadInputError(
                f"{prefix + name!r} is packed and read-only; call torchsmash.unpack first, or use "
                "torchsmash.load"
            )


def mark_weights(model: nn.Module) -> None:
    """Brings Python's side up to date, after the library has changed the model's weights."""
    for module in model.modules():
        weights = [marked(weight) for weight in module.parameters(recurse=False)]
        for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
            for key, hook in list(hooks.items()):
                if getattr(hook, "hook", hook) in (dequantize_state, refuse_to_load):
                    del hooks[key]
        if any(map(is_packed, module.parameters())):
            module.register_load_state_dict_pre_hook(refuse_to_load)
        if any(map(is_packed, weights)):
            module.register_state_dict_post_hook(dequantize_state)
