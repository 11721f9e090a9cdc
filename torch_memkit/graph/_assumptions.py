"""What an order takes for granted about inputs and modules, so that each call can check it.

An order found for an evaluating model is wrong once dropout draws, and one found for two inputs is wrong when they are
the same tensor and the graph writes to it.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch

from torch_memkit import _native
from torch_memkit._compat import graphs as compat
from torch_memkit._native import _C
from torch_memkit.graph._trust import is_tensor_function, is_transparent
from torch_memkit.graph._values import CONSTANTS, is_plain_tensor, items_of

_SCALARS = {type(None), bool, int, float, str}
_INTEGERS = {int}


@dataclass(frozen=True)
class Assumptions:
    """Tensors are numbered in the order in which `describe` meets them."""

    facts: Mapping[str, Any]
    groups: Sequence[int]
    written: Set[int]
    tracked: Set[int]  # Those that required gradients.
    grad_enabled: bool
    saw_gradients: bool
    may_enable_grad: bool

    def broken_by(self, roots: Mapping[str, Any]) -> str | None:
        tensors: list[torch.Tensor] = []
        for key, fact in self.facts.items():
            if describe(roots[key], tensors) != fact:
                return f"{key} differs in its value, rank, mode, settings or hooks"
        tracked: set[int] = set()
        if torch.is_grad_enabled() or self.may_enable_grad:
            tracked = {index for index, tensor in enumerate(tensors) if tensor.requires_grad}
        if not tracked <= self.tracked:
            return "more tensors require gradients"
        if torch.is_grad_enabled() and not self.grad_enabled and self.saw_gradients:
            return "autograd is on"
        if self.written or tracked:
            groups = memory_groups(tensors, self.written)
            delicate = {groups[index] for index in (*self.written, *tracked)}
            if any(group in delicate and self.groups[i] != self.groups[group] for i, group in enumerate(groups)):
                return "more tensors share memory"
        return None


def describe(value: Any, tensors: list[torch.Tensor]) -> Any:
    """All that decides what a node writes or draws. Sizes, strides and dtypes do not. Adds the tensors to `tensors`."""
    # This runs for every setting of every layer in each call, hence the shortcuts.
    kind = type(value)
    if kind in _SCALARS:
        return kind is bool, value  # As an index, True copies and 1 does not.
    if kind is tuple and _INTEGERS.issuperset(map(type, value)):
        return "integers", value
    if is_plain_tensor(value):
        tensors.append(value)
        return "tensor", value.ndim, value.numel() == 0, compat.has_gradient_hooks(value)
    if (items := items_of(value)) is not None:
        layout = list(value) if isinstance(value, dict) else isinstance(value, list)
        return [layout, *[describe(item, tensors) for item in items]]
    if isinstance(value, torch.nn.Module) and is_transparent(value):
        state = compat.module_state(value).values()
        return kind, [setting if type(setting) in _SCALARS else describe(setting, tensors) for setting in state]
    if isinstance(value, CONSTANTS) or is_tensor_function(value):
        return repr(value) if isinstance(value, CONSTANTS) else value.__name__, "constant"
    return ("generator",) if isinstance(value, torch.Generator) else ("unknown",)


def memory_groups(tensors: Sequence[torch.Tensor], written: Set[int]) -> list[int]:
    """For each tensor, the number of one that stands for all that share its memory."""
    first: dict[int, int] = {}
    # Taking an address fetches a lazy tensor. Once the written ones are real, one that is still lazy is none of them.
    for index in written:
        tensors[index].untyped_storage()
    loaded = _native.is_loaded()
    owners = [
        compat.base_of(tensor) if loaded and _C.is_lazy(tensor) else tensor.untyped_storage() for tensor in tensors
    ]
    groups = [first.setdefault(id(owner), index) for index, owner in enumerate(owners)]
    # Two storages can cover the same bytes, as after two calls of `from_numpy`.
    spans = sorted(
        (owner.data_ptr(), owner.nbytes(), index)
        for index in first.values()
        if isinstance(owner := owners[index], torch.UntypedStorage) and _has_address(tensors[index])
    )
    merged, leader, end = {}, 0, 0
    for start, size, index in spans:
        if start >= end:
            leader = index
        merged[index], end = leader, max(end, start + size)
    return [merged.get(group, group) for group in groups]


def _has_address(tensor: torch.Tensor) -> bool:
    return not (type(tensor) is compat.FakeTensor or tensor.is_meta)
