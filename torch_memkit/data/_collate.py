"""A `collate_fn` that stacks straight into pinned memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from torch_memkit import _compat, _nested
from torch_memkit.pinned import _role
from torch_memkit.pinned._tensors import pin_tensor


def collate(batch: Sequence[Any]) -> Any:
    """What `default_collate` returns, with each tensor written once, into pinned memory.

    In a DataLoader worker it only stacks, because a worker must not start CUDA.
    """
    if not _role.can_pin():
        return default_collate(batch)  # type: ignore[arg-type]
    # Built on each call, because users register their own types in torch's table.
    table = {kind: functools.partial(_collate_field, plain) for kind, plain in _compat.default_collate_fn_map.items()}
    return _compat.collate_with(batch, collate_fn_map=table)  # type: ignore[arg-type]


def _collate_field(plain: Callable[..., Any], samples: Sequence[Any], **context: Any) -> Any:
    stackable = plain is _compat.collate_tensor_fn and all(type(sample) is torch.Tensor for sample in samples)
    native = _role.pool() if stackable else None
    stacked = native.stack_pinned(samples) if native else None
    if stacked is not None:
        return stacked
    return _nested.map_tensors(lambda t: pin_tensor(t) if t.is_cpu else t, plain(samples, **context))
