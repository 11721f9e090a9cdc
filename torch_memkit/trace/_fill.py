"""Values for the storages that no replayed call computes, chosen so that a model's numbers stay finite and normal."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_memkit._operators import is_listed
from torch_memkit.trace._calls import Call
from torch_memkit.trace._indices import Repair
from torch_memkit.trace._values import Storage, View, views_in

# Drawing costs ten times as much as copying. Twice a prime, so that the rows of a matrix differ and masks alternate.
_DRAWN = 2 * 4099
_MULTIPLIES = re.compile(r"mm$|mv$|matmul|linear|conv|einsum|embedding|lstm|gru|rnn|attention|_layer_fwd")


class Range(NamedTuple):
    low: float
    high: float
    priority: int = 0


def ranges(calls: Sequence[Call], repairs: Sequence[list[Repair]]) -> dict[Storage, Range]:
    """What each storage's readers want. An index's range passes back to the integers that it was computed from."""
    found: dict[Storage, Range] = {}

    def offer(view: View, wish: Range) -> None:
        if view.storage is not None and (view.storage not in found or found[view.storage].priority <= wish.priority):
            found[view.storage] = wish

    for call, its_repairs in zip(reversed(calls), reversed(repairs), strict=True):
        multiplies = _MULTIPLIES.search(call.name) is not None
        passed = [
            found[view.storage] for view in views_in(call.node.outputs) if view.storage in found and _is_int(view)
        ]
        for name, value in call.arguments.items():
            for view in views_in(value):
                if not _is_int(view):
                    offer(view, _real_range(name, view, multiplies))
                elif passed:
                    offer(view, passed[0]._replace(priority=0))
        for repair in its_repairs:
            if repair.below is not None:
                value = call.arguments[repair.argument]
                offer(value if repair.item is None else value[repair.item], Range(0, max(repair.below, 1), 1))
    return found


def _is_int(view: View) -> bool:
    return not (view.dtype.is_floating_point or view.dtype.is_complex)


def _real_range(argument: str, view: View, multiplies: bool) -> Range:
    if argument == "found_inf":  # Anything else makes a fused optimizer do nothing.
        return Range(0, 0, 3)
    if argument == "logsumexp":
        return Range(8, 8, 3)
    if len(view.shape) < 2 or not view.numel:
        return Range(0.25, 0.5) if view.shape else Range(1, 1)
    row = view.numel // view.shape[0]
    if multiplies:  # A product then keeps the variance of its other factor.
        return Range(-math.sqrt(3 / row), math.sqrt(3 / row), 2)
    return Range(0.5 / row, 1 / row, 1)  # Positive, since an optimizer may take its root.


def read_before_written(calls: Sequence[Call]) -> set[Storage]:
    """Results of `empty` whose values matter. `torch.tensor` and custom kernels write with no recorded call."""
    blank: set[Storage | None] = set()
    found = set()
    for call in calls:
        if not (call.is_view and all(view.storage in blank for view in views_in(call.node.outputs))):
            for parameter in call.parameters:
                overwrites = parameter.is_out or (parameter.written and is_listed("overwrites", call.node.name))
                for view in views_in(call.arguments.get(parameter.name)):
                    if view.storage is not None and view.storage in blank:
                        blank.remove(view.storage)
                        if not overwrites or view.numel * view.dtype.itemsize < view.storage.size:
                            found.add(view.storage)
        if call.function is not None and not call.parameters:  # A collective.
            found.update(view.storage for view in call.views() if view.storage is not None and view.storage in blank)
        if is_listed("leaves_uninitialized", call.node.name) or call.name in ("resize", "resize_as"):
            blank.update(
                view.storage
                for view in views_in(call.node.outputs)
                if view.storage and view.storage.call == call.node.id
            )
    return found


def fill(flat: torch.Tensor, storage: Storage, wish: Range | None) -> None:
    drawn = flat[:_DRAWN]
    if len(storage.dtypes) > 1:  # Only zero is valid in every dtype.
        drawn.zero_()
    elif flat.dtype == torch.bool:  # Every row then has both values, so no softmax sees only -inf.
        drawn.zero_()[::2] = True
    elif flat.is_floating_point() or flat.is_complex():
        low, high, _ = wish or Range(0.25, 0.5)
        if flat.element_size() == 1:  # The float8 types have no random kernels.
            drawn.fill_(high)
        else:
            drawn.uniform_(low, high)
    elif wish is not None:
        drawn.random_(0, min(int(wish.high), torch.iinfo(flat.dtype).max))
    else:  # Bytes are mostly a kernel's workspace, which it reads as floats.
        drawn.fill_(flat.dtype != torch.uint8)
    rows, rest = divmod(len(flat), _DRAWN)
    if rows:
        flat[_DRAWN : rows * _DRAWN].view(-1, _DRAWN).copy_(drawn)
        flat[rows * _DRAWN :].copy_(drawn[:rest])
