"""What is known of a tensor's values.

A small tensor always has values, so that code can branch on it. They are the real ones, unless they come from a large
tensor, which has none: then they are made up, and so is all that is computed from them.
"""

import math
from collections.abc import Sequence

import torch

from torch_memkit._native import _C

# As `dry_run::Flag`.
SEEN, BORN, MADE_UP, LEFT_OVER, CHOSEN = 1, 2, 4, 8, 16

# In elements. Token ids and masks decide shapes far more often than floats do.
_MOST_FLOATS, _MOST_INTEGERS = 1 << 14, 1 << 20

CHECKS = ("aten::all", "aten::_is_all_true")


def is_small(shape: Sequence[int], dtype: torch.dtype) -> bool:
    return math.prod(shape) <= (_MOST_FLOATS if dtype.is_floating_point or dtype.is_complex else _MOST_INTEGERS)


def has_small_storage(tensor: torch.Tensor) -> bool:
    return is_small([_C.storage_bytes(tensor) // tensor.itemsize], tensor.dtype)


def has(tensor: torch.Tensor, flags: int) -> bool:
    """Any of them."""
    return bool(_C.add_flags(tensor, 0) & flags)


def stand_in(dtype: torch.dtype, operator: str) -> float:
    """A loss of 1 passes for finite and for not yet converged. 0 is a valid index. A check of all elements passes."""
    return 1 if dtype.is_floating_point or operator in CHECKS else 0


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """With the same bytes, unless it is from before the run and on a real GPU."""
    if tensor.is_cpu:
        return tensor
    return _C.on_host(tensor) if has(tensor, BORN) else tensor.cpu()
