"""Running a model whose weights do not all fit."""

from collections.abc import Iterator

import torch
from torch import nn

from torch_memkit import _nested, _supported
from torch_memkit._device import Device
from torch_memkit._native import _C
from torch_memkit._sizes import BudgetError, Size, format_minimum, format_size, parse_budget
from torch_memkit._warn import warn
from torch_memkit.weights._offloading import Offloading, Options, bytes_of, target_of
from torch_memkit.weights._rebind import can_rebind

# These hand all their weights, and their children's, to one operator.
_FUSED = (nn.RNNBase, nn.MultiheadAttention, nn.TransformerEncoderLayer)
# For an embedding or a head: two blocks, and the bias.
_ROOM_FOR_BLOCKS = 16 << 20
_TIMES_WIDER = 8


class OffloadHandle:
    """What `offload_weights` returns. Dropping it changes nothing."""

    def __init__(self, offloading: Offloading) -> None:
        self._offloading = offloading

    def remove(self) -> None:
        """Put the weights back on their devices, with all that was written to them. Those that were lazy are again."""
        self._offloading.remove()


def offload_weights(
    module: nn.Module, budget: Size, *, device: Device | None = None, prefetch: int = 1
) -> OffloadHandle:
    """Keep at most `budget` of the module's parameters resident on `device`, and fetch the rest as they are used.

    The default device is where the parameters are. `prefetch` is how many weights are read ahead of their use.
    A budget of "min" is the least that works.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"offload_weights takes a module, not {type(module).__name__}.")
    if isinstance(prefetch, bool) or not isinstance(prefetch, int) or prefetch < 0:
        raise ValueError(f"prefetch must be a count of weights, 0 or more, not {prefetch!r}.")
    _supported.require("weights")
    limit = parse_budget(budget)
    weights = _check_weights(module)
    target = target_of(weights, device)
    name, smallest = max(_needs(module), key=lambda need: need[1], default=("", 0))
    limit = smallest if limit is None else limit
    offloading = Offloading(module, target, Options(limit, min(prefetch, len(weights))))
    handle = OffloadHandle(offloading)
    if bytes_of(weights) <= limit:
        offloading.start([])  # Everything fits, so nothing has to stand between the model and its weights.
        return handle

    if limit < smallest:
        figures = f"the smallest budget that works is {format_minimum(smallest)}, which {name} needs at once"
        raise BudgetError.on(target, f"{figures}. The budget is {format_size(limit)}.")
    if stuck := next((name for name, weight in module.named_parameters() if not can_rebind(weight)), None):
        raise RuntimeError(f"{stuck} is still part of an autograd graph. Drop the outputs of earlier steps first.")
    movable = offloading.movable(weights)
    moving = set(map(id, movable))
    seen = {name: weight for name, weight in module.named_parameters() if id(weight) not in moving and weight.numel()}
    resident = bytes_of(seen.values())
    if resident + smallest > limit:
        warn(
            f"{format_size(resident)} of weights cannot be offloaded, so they exceed the budget. Something else sees "
            f"the memory of {next(iter(seen))}, such as a view, a kept state_dict() or another process."
        )
    if movable:
        offloading.count_immovable(min(resident, limit - smallest))
    offloading.start(movable)
    return handle


def _check_weights(module: nn.Module) -> list[nn.Parameter]:
    for name, weight in module.named_parameters():
        if torch.nn.parameter.is_lazy(weight) or weight.is_meta or not _nested.is_plain(weight):
            raise ValueError(f"{name} cannot be offloaded: it is sharded, sparse, quantized or without data.")
        if _C.is_offloaded(weight) and not _C.is_in_budget_of_process(weight):
            raise RuntimeError(f"{name} is offloaded already. Call remove() on the earlier handle first.")
    return [weight for weight in module.parameters() if weight.numel() > 0]


def _needs(module: nn.Module) -> Iterator[tuple[str, int]]:
    """For each weight: its layer, and the bytes that one operator is expected to need with it."""
    for name, layer in module.named_modules():
        fused = isinstance(layer, _FUSED)
        weights = [weight for weight in layer.parameters(recurse=fused) if weight.numel() > 0]
        # A matrix comes with its layer's bias, and a norm's scale with its shift.
        vectors = [weight for weight in weights if fused or weight is getattr(layer, "bias", None)]
        for weight in weights:
            together = bytes_of([weight, *vectors])
            yield name or type(layer).__name__, min(together, _ROOM_FOR_BLOCKS) if _has_blocks(layer) else together


def _has_blocks(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Embedding):
        return layer.max_norm is None
    return isinstance(layer, nn.Linear) and layer.out_features > _TIMES_WIDER * layer.in_features
