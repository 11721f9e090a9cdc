"""The values that flow through the analysis: fake tensors, plain data, and a mark for everything else."""

import numbers
import weakref
from collections import OrderedDict
from typing import Any, NoReturn

import torch
from torch.fx.immutable_collections import immutable_dict, immutable_list

from torch_memkit._compat import graphs as compat
from torch_memkit.graph._trust import is_tensor_function, is_transparent


class Unanalysed:
    """A value of which nothing is known. Any use of it fails, with this class's name in the message."""

    def __bool__(self) -> NoReturn:
        raise TypeError("Unanalysed has no truth value")


UNKNOWN = Unanalysed()

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
CONSTANTS = (
    *(int, float, str, type(None), type(...), numbers.Number),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme),
)
_DATA = (*CONSTANTS, *SYMBOLS, torch.Generator, range)
_SEQUENCES = (tuple, list)
_TENSORS = {torch.Tensor, torch.nn.Parameter, compat.FakeTensor}
_PLAIN_SEQUENCES = {tuple, list, immutable_list, torch.Size}
_DICTS = {dict, immutable_dict, OrderedDict}


def is_plain_tensor(value: Any) -> bool:
    """A subclass runs its own code in each operator, and sparse and quantized tensors have no single storage."""
    if type(value) not in _TENSORS:
        return False
    return value.layout is torch.strided and not (value.is_nested or value.is_quantized or compat.is_transformed(value))


def is_data(leaf: Any) -> bool:
    return isinstance(leaf, (compat.FakeTensor, *_DATA))


def items_of(value: Any) -> list[Any] | None:
    """What a plain container holds, or None for any other value. A subclass could run code when it is indexed."""
    kind = type(value)
    if kind in _DICTS:
        return list(value.values())
    is_named_tuple = isinstance(value, tuple) and hasattr(kind, "__match_args__")
    return list(value) if kind in _PLAIN_SEQUENCES or is_named_tuple else None


def leaves(value: Any) -> list[Any]:
    found, pending = [], [value]
    while pending:
        value = pending.pop()
        if type(value) is compat.FakeTensor:
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            pending += reversed(value)
        elif isinstance(value, dict):
            pending += reversed(value.values())
        elif isinstance(value, slice):
            pending += value.step, value.stop, value.start
        else:
            found.append(value)
    return found


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


class StandIns:
    """Copies of the caller's values, with fake tensors in place of real ones. Use it inside a fake mode."""

    def __init__(self) -> None:
        self.fakes: dict[int, Any] = {}  # By the id of the real tensor, which the caller keeps alive.

    def of(self, value: Any) -> Any:
        if is_plain_tensor(value):
            if id(value) not in self.fakes:
                self.fakes[id(value)] = fake_like(value, value.requires_grad, value.is_leaf)
            return self.fakes[id(value)]
        if isinstance(value, SYMBOLS):
            return UNKNOWN if compat.hint(value) is None else compat.hint(value)
        if isinstance(value, _DATA) or is_tensor_function(value):
            return value
        if (items := items_of(value)) is not None:
            return refill(value, [self.of(item) for item in items])
        if isinstance(value, weakref.ref) and is_plain_tensor(value()):  # Recurrent layers watch their weights so.
            return weakref.ref(self.of(value()))
        if isinstance(value, torch.nn.Module) and is_transparent(value):
            twin = object.__new__(type(value))
            torch.nn.Module.__init__(twin)
            vars(twin).update(self.of(compat.module_state(value)))
            return twin
        return UNKNOWN


def refill(container: Any, items: list[Any]) -> Any:
    if isinstance(container, dict):
        return dict(zip(container, items, strict=True))
    if isinstance(container, list):
        return items
    return container._make(items) if hasattr(container, "_make") else type(container)(items)


def fake_like(tensor: torch.Tensor, requires_grad: bool, is_leaf: bool) -> Any:
    """Made from the metadata alone: asking a lazy or offloaded tensor for its storage would fetch it."""
    shape, strides = [compat.hint(n) for n in tensor.shape], [compat.hint(n) for n in tensor.stride()]
    offset = compat.hint(tensor.storage_offset())
    if None in (*shape, *strides, offset):
        return UNKNOWN
    span = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    whole = torch.empty(span, dtype=tensor.dtype, device=tensor.device)
    if requires_grad and not is_leaf:
        with torch.enable_grad():  # Autograd allows writes to it, and not to a leaf.
            return whole.requires_grad_().clone().as_strided(shape, strides, offset)
    return whole.as_strided(shape, strides, offset).detach().requires_grad_(requires_grad)
