"""Putting a lazy storage under a tensor that users already hold."""

import torch

from torch_memkit import _compat
from torch_memkit._native import _C


def can_rebind(tensor: torch.Tensor) -> bool:
    """False for a tensor that was born real while an autograd graph or a view refers to it."""
    return _C.can_be_lazy(tensor) or _compat.can_swap_impl(tensor)


def make_guardable(tensor: torch.Tensor) -> None:
    """Lets a tensor that was born real take a lazy storage later, if nothing else refers to it."""
    if not _C.can_be_lazy(tensor) and _compat.can_swap_impl(tensor):
        _C.swap_with_guarded_twin(tensor, _compat.impl_swapper())


def rebind(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """`tensor.data = data`, without touching `data`. The gradient follows, as in `Module.to`."""
    make_guardable(tensor)
    tensor.data = data
    if tensor.is_leaf and tensor.grad is not None:
        tensor.grad.data = tensor.grad.to(data.device, data.dtype)
