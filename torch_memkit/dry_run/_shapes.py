"""The layouts of a call's results, from torch's meta kernels. Where they depend on the data, their upper bounds."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from torch_memkit.dry_run._calls import Call, Layout, instances, mapped

_MOST_REMEMBERED = 1 << 15


class Outcome(NamedTuple):
    results: list[Any]  # With a `Layout` for each new tensor, and None for each argument that is returned.
    written: list[Layout]  # Of `call.written`, if the call may resize those.


class Shapes:
    """Many meta kernels are slow Python, and a model calls few distinct ones."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Outcome] = {}

    def infer(self, call: Call) -> Outcome:
        kernel = call.kernel
        if call.written and not kernel.has_out and None not in kernel.returned:
            return Outcome([None] * len(kernel.returned), [])
        key = kernel.function, _frozen(call.arguments, kernel.is_pointwise)
        if key not in self._known:
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            self._known[key] = _run(call, kernel)
        return self._known[key]


def depends_on_data(call: Call) -> bool:
    if call.name == "index":
        return bool(masks_of(call))
    return call.name in _BOUNDS and call.get("output_size") is None


def masks_of(call: Call) -> list[torch.Tensor]:
    """Those that it indexes with."""
    return list(filter(_is_mask, call["indices"])) if call.name == "index" else []


def selected(call: Call, counts: list[int]) -> Outcome:
    """For an index whose masks select so many elements each."""
    return _run(call, lambda arguments: _index(arguments, counts))


def bound(call: Call) -> Outcome:
    """As if every element were selected, and were unlike every other."""
    if call.kernel.has_out or _BOUNDS[call.name] is None or call.get("minlength") == 0:
        raise NotImplementedError(
            f"a dry run cannot bound the shape of {call.name}'s result, which depends on values that it does not have."
        )
    return _run(call, _BOUNDS[call.name])


def _run(call: Call, function: Any) -> Outcome:
    arguments = call.moved("meta", _meta)
    results = function(arguments)
    new = [None if index is not None else each for each, index in zip(results, call.kernel.returned, strict=True)]
    written = instances(torch.Tensor, [arguments[index] for index in call.kernel.written if call.kernel.has_out])
    # A meta kernel may return a view of something larger, where the real one fills a tensor of its own.
    return Outcome(mapped(torch.Tensor, lambda each: _dense(call, each), new), list(map(Layout.of, written)))


def _dense(call: Call, tensor: torch.Tensor) -> Layout:
    return Layout.of(tensor if call.name == "empty_strided" else torch.empty_like(tensor))


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _frozen(value: Any, without_floats: bool) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list):
        return tuple(_frozen(each, without_floats) for each in value)
    kind: type = type(value)
    return kind if kind is torch.Generator or (without_floats and kind is float) else (kind, value)


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _indices(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.int64, device="meta")


def _index(arguments: list[Any], counts: list[int] | None = None) -> list[torch.Tensor]:
    tensor, indices = arguments
    chosen = iter(counts or [each.numel() for each in indices if _is_mask(each)])
    spelled = [[_indices(next(chosen))] * each.dim() if _is_mask(each) else [each] for each in indices]
    return [torch.ops.aten.index(tensor, [each for part in spelled for each in part])]


def _masked_select(arguments: list[Any]) -> list[torch.Tensor]:
    return [arguments[0].new_empty(torch.broadcast_shapes(*(each.shape for each in arguments)).numel())]


def _unique(tensor: torch.Tensor, inverse: bool, counts: bool, dim: int | None) -> list[torch.Tensor]:
    count, places = (tensor.numel(), tensor.shape) if dim is None else (tensor.shape[dim], (tensor.shape[dim],))
    values = tensor.new_empty(count if dim is None else tensor.shape)
    return [values, _indices(*places) if inverse else _indices(0), _indices(count * counts)]


# By the operator's name. Each takes its arguments on the meta device. With None there is no bound.
_BOUNDS: dict[str, Callable[[list[Any]], list[torch.Tensor]] | None] = {
    "index": _index,
    "masked_select": _masked_select,
    "nonzero": lambda given: [_indices(given[0].numel(), given[0].dim())],
    "_unique": lambda given: _unique(given[0], given[2], False, None)[:2],
    "_unique2": lambda given: _unique(given[0], given[2], given[3], None),
    "unique_dim": lambda given: _unique(given[0], given[3], given[4], given[1]),
    "unique_consecutive": lambda given: _unique(*given),
    "torchvision::nms": lambda given: [_indices(len(given[0]))],
    "repeat_interleave": None,
    # Counts of experts or classes give `minlength`, and their values lie below it.
    "bincount": lambda given: [_indices(given[2]) if given[1] is None else given[1].new_empty(given[2])],
}
