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
from torch_memkit.graph._trust import is_tensor_function, is_transparent
from torch_memkit.graph._values import CONSTANTS, is_plain_tensor, items_of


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
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor) and is_plain_tensor(value):
        tensors.append(value)
        return "tensor", value.ndim, compat.has_gradient_hooks(value)
    if (items := items_of(value)) is not None:
        return [list(value) if isinstance(value, dict) else None, *[describe(item, tensors) for item in items]]
    if isinstance(value, torch.nn.Module):
        return (type(value), describe(compat.module_state(value), tensors)) if is_transparent(value) else ("unknown",)
    if isinstance(value, CONSTANTS) or is_tensor_function(value):
        return repr(value) if isinstance(value, CONSTANTS) else value.__name__, "constant"
    return ("generator",) if isinstance(value, torch.Generator) else ("unknown",)


def memory_groups(tensors: Sequence[torch.Tensor], written: Set[int]) -> list[int]:
    """For each tensor, the number of one that stands for all that share its memory."""
    first: dict[int, int] = {}
    # Taking an address fetches a lazy tensor. Once the written ones are real, one that is still lazy is none of them.
    for index in written:
        tensors[index].untyped_storage()
    native = _native.loaded_extension()
    owners = [
        compat.base_of(tensor) if native and native.is_lazy(tensor) else tensor.untyped_storage() for tensor in tensors
    ]
    groups = [first.setdefault(id(owner), index) for index, owner in enumerate(owners)]
    # Two storages can cover the same bytes, as after two calls of `from_numpy`.
    spans = sorted(
        (str(owner.device), owner.data_ptr(), owner.nbytes(), index)
        for index in first.values()
        if isinstance(owner := owners[index], torch.UntypedStorage) and owner.device.type != "meta"
    )
    merged, leader, end = {}, 0, ("", 0)
    for device, start, size, index in spans:
        if (device, start) >= end:
            leader = index
        merged[index], end = leader, max(end, (device, start + size))
    return [merged.get(group, group) for group in groups]
