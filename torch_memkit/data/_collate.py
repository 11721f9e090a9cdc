"""A `collate_fn` that stacks straight into pinned memory."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_memkit._compat import loader as compat
from torch_memkit._native import _C
from torch_memkit.pinned import _role

_HOST = torch.device("cpu")


def collate(batch: Sequence[Any]) -> Any:
    """What `default_collate` returns, with each tensor written once, into pinned memory.

    In a DataLoader worker it only stacks, because a worker must not start CUDA.
    """
    if not _role.pool_serves() and not _role.can_pin():
        return collate_unpinned(batch)
    # Users register their own types in torch's table, at any time.
    return _collate(batch, _pinning_table(tuple(compat.default_collate_fn_map.items())))


def collate_unpinned(batch: Sequence[Any]) -> Any:
    """`default_collate`, with errors that name the field."""
    return _collate(batch, compat.default_collate_fn_map)


def _collate(batch: Any, table: Any) -> Any:
    try:
        return compat.collate_with(batch, collate_fn_map=table)
    except RuntimeError as error:
        if mismatch := _find_mismatch(batch, "sample"):
            raise RuntimeError(f"{error}. {mismatch}") from None
        raise


@functools.lru_cache(maxsize=1)
def _pinning_table(entries: tuple[tuple[Any, Callable[..., Any]], ...]) -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {}
    for kind, plain in entries:
        if plain is compat.collate_tensor_fn:
            table[kind] = _stack_pinned
        elif plain in compat.number_collators:
            table[kind] = functools.partial(_numbers_pinned, compat.number_collators[plain])
        elif plain in compat.collators_that_make_no_tensor:
            table[kind] = plain
        else:
            table[kind] = functools.partial(_collate_then_pin, plain)
    return table


def _stack_pinned(samples: Sequence[Any], **context: Any) -> Any:
    stacked = _C.stack_pinned(samples) if _role.pool_serves() else None
    return _collate_then_pin(compat.collate_tensor_fn, samples, **context) if stacked is None else stacked


def _numbers_pinned(dtype: torch.dtype | None, samples: Sequence[Any], **context: Any) -> Any:
    return _role.call_in_role(torch.tensor, (samples,), {"dtype": dtype, "device": _HOST, "pin_memory": True})


def _collate_then_pin(plain: Callable[..., Any], samples: Sequence[Any], **context: Any) -> Any:
    collated = plain(samples, **context)
    if isinstance(collated, torch.Tensor) and not collated.is_cpu:
        return collated
    return _role.call_in_role(compat.pin_batch, (collated,), {})


def _find_mismatch(samples: Sequence[Any], field: str) -> str | None:
    """Where the samples first differ in shape or length."""
    first = samples[0]
    is_array = hasattr(first, "shape")
    if not is_array and (isinstance(first, str | bytes) or not isinstance(first, Mapping | Sequence)):
        return None
    for index, sample in enumerate(samples):
        if is_array and (shape := tuple(getattr(sample, "shape", ()))) != tuple(first.shape):
            return f"{field} has shape {tuple(first.shape)} in entry 0 and {shape} in entry {index} of the batch."
        if isinstance(first, Sequence) and len(sample) != len(first):
            return f"{field} has length {len(first)} in entry 0 and {len(sample)} in entry {index} of the batch."
    for key in () if is_array else first if isinstance(first, Mapping) else range(len(first)):
        name = f".{first._fields[key]}" if hasattr(first, "_fields") else f"[{key!r}]"
        if mismatch := _find_mismatch([sample[key] for sample in samples], field + name):
            return mismatch
    return None
