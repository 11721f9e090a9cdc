"""Integers and masks that are valid for the call that reads them. A trace holds no values, so theirs are made up.

They are put right just before each use, because most are computed from other made-up values.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_memkit.trace._calls import Call
from torch_memkit.trace._values import View, views_in

_MASKS = (torch.bool, torch.uint8)
_DIVISIONS = {"div", "divide", "floor_divide", "remainder", "fmod"}


class Repair(NamedTuple):
    argument: str
    item: int | None  # Its place in a list.
    apply: Callable[[torch.Tensor], torch.Tensor]
    below: int | None = None  # For an index, the size of what it selects from.


def repairs(call: Call) -> list[Repair]:
    integers = [view for view in call.views() if not (view.dtype.is_floating_point or view.dtype.is_complex)]
    if not integers and "assert" not in call.name and "cholesky" not in call.name:
        return []
    found = [*_index_lists(call), *_exact(call)]
    taken = {repair.argument for repair in found}
    for name, (low, high) in _ranges(call).items():
        view = call.arguments.get(name)
        if name not in taken and view in integers and view.dtype != torch.bool:
            found.append(_clamp(name, None, low, high))
    return found


def _clamp(name: str, item: int | None, low: int, high: int | None) -> Repair:
    def apply(tensor: torch.Tensor) -> torch.Tensor:
        # Torch refuses to write through an expanded view.
        once = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        top = None if high is None else min(max(high - 1, low), torch.iinfo(tensor.dtype).max)
        tensor.as_strided(once, tensor.stride()).clamp_(low, top)
        return tensor

    return Repair(name, item, apply, high)


def _ranges(call: Call) -> dict[str, tuple[int, int | None]]:
    """For each argument, its lowest value and one past its highest."""
    name, a = call.name, call.arguments
    source = next((a[key] for key in ("self", "input", "weight", "log_probs") if isinstance(a.get(key), View)), None)
    shape: Sequence[int] = a.get("self_sizes") or a.get("sizes") or (source.shape if source else ()) or (1,)
    if "embedding" in name:
        rows = a["num_weights"] if "num_weights" in a else shape[0]
        bags = a["grad"].shape[0] if "offset2bag" in a else 1
        return {"indices": (0, rows), "maximum_indices": (0, rows), "offset2bag": (0, bags)}
    if "unpool" in name:
        return {"indices": (0, math.prod(a["output_size"]))}
    if "pool" in name:
        return {"indices": (0, math.prod(shape[-3 if "3d" in name else -2 :]))}
    if "ctc_loss" in name:
        longest = a["targets"].shape[-1] // (1 if len(a["targets"].shape) == 2 else shape[1])
        lengths = {"input_lengths": (shape[0], shape[0] + 1), "target_lengths": (0, longest + 1)}
        return {"targets": (0, shape[-1]), **lengths}
    if "loss" in name:
        return {"target": (0, shape[1 if len(shape) > 1 else 0])}
    if name == "one_hot":
        return {"self": (0, next(views_in(call.node.outputs)).shape[-1])}
    if name == "bincount":
        return {"self": (0, next(views_in(call.node.outputs)).numel)}
    if name in _DIVISIONS:
        return {"other": (1, None)}
    if "sparse_coo_tensor" in name and "size" in a and "indices" in a:
        return {"indices": (0, min(a["size"][: a["indices"].shape[0]], default=1))}
    if not a.keys() & {"index", "indices", "pivots", "LU_pivots"}:
        return {}
    size = math.prod(shape) if a.get("dim") is None else shape[a["dim"]] if isinstance(a["dim"], int) else 1
    if "segment_reduce" in name or ("dim" not in a and name not in ("take", "put", "take_backward")):
        size = 1  # An operator that is not known here gets the one index that is always valid.
    return {"index": (0, size), "indices": (0, size), "pivots": (1, 2), "LU_pivots": (1, 2)}


def _index_lists(call: Call) -> Iterator[Repair]:
    """For `tensor[i, mask]`. How much a mask selected shows in the `nonzero` call inside."""
    indices = call.arguments.get("indices")
    if not isinstance(indices, list) or not any(views_in(indices)):
        return
    shape, dim = call.arguments["self"].shape, 0
    counts = (next(views_in(node.outputs)).shape[0] for node in call.node.inner if node.name == "aten::nonzero")
    for item, view in enumerate(indices):
        if view is not None and view.dtype in _MASKS:
            if (count := next(counts, None)) is not None:
                yield Repair("indices", item, functools.partial(_mask, count))
            dim += len(view.shape) - 1
        elif view is not None:
            yield _clamp("indices", item, 0, shape[dim])
        dim += 1


def _exact(call: Call) -> Iterator[Repair]:
    """Values that decide the shape of a result, or that must agree with each other."""
    name, a = call.name, call.arguments
    results = list(views_in(call.node.outputs))
    if name in ("nonzero", "argwhere", "nonzero_numpy") or (name == "where" and len(a) == 1):
        yield Repair(next(iter(a)), None, functools.partial(_mask, results[0].shape[0]))
    elif name in ("masked_select", "masked_scatter", "masked_select_backward", "masked_scatter_backward"):
        selected = results[0] if name.endswith(("select", "scatter_backward")) else a.get("source") or a["grad"]
        whole = math.prod(
            torch.broadcast_shapes(
                a["mask"].shape, next(views_in(call.node.inputs[name.endswith("select_backward") :])).shape
            )
        )
        yield Repair("mask", None, functools.partial(_mask, selected.numel * a["mask"].numel // max(whole, 1)))
    elif name == "repeat_interleave" and isinstance(a["repeats"], View):
        total = results[0].shape[a.get("dim") or 0]
        if "self" in a and a["repeats"].numel == 1:
            total //= max(a["self"].numel if a.get("dim") is None else a["self"].shape[a["dim"]], 1)
        yield Repair("repeats", None, lambda old: _shares(total, old.numel()).to(old).view(old.shape))
    elif "embedding_bag" in name and "offsets" in a:
        total, last = a["indices"].numel, int(bool(a.get("include_last_offset")))
        yield Repair("offsets", None, lambda old: _starts(total, old.numel() - last)[: old.numel()].to(old))
    elif name == "_pack_padded_sequence":
        total, steps = results[0].shape[0], results[1].numel
        yield Repair("lengths", None, lambda old: _lengths(total, steps, old.numel()))
    elif name in ("cholesky", "linalg_cholesky", "linalg_cholesky_ex"):
        yield Repair("self", None, lambda old: torch.ones_like(old[..., 0]).diag_embed() if old.numel() else old)
    elif name in ("_assert_async", "_functional_assert_async"):
        yield Repair("self", None, torch.ones_like)


def _mask(count: int, old: torch.Tensor) -> torch.Tensor:
    mask = torch.zeros(old.numel(), dtype=old.dtype, device=old.device)
    mask[:: max(old.numel() // max(count, 1), 1)][:count] = 1
    return mask.view(old.shape)


def _shares(total: int, count: int) -> torch.Tensor:
    """`count` numbers that add up to `total`, from the largest down."""
    return (torch.arange(count) < total % max(count, 1)) + total // max(count, 1)


def _starts(total: int, count: int) -> torch.Tensor:
    return torch.arange(count + 1) * total // max(count, 1)


def _lengths(total: int, longest: int, count: int) -> Any:
    return torch.cat([torch.tensor([longest]), _shares(total - longest, count - 1)])
