"""Every use of a private torch API."""

from collections.abc import Callable
from typing import Any

import torch
from torch.hub import tqdm as progress_bar  # type: ignore[attr-defined]  # tqdm if installed, else torch's own.
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.data._utils.collate import collate as collate_with
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

__all__ = ["collate_tensor_fn", "collate_with", "default_collate_fn_map", "progress_bar"]

# Asks torch alone, so it starts no CUDA.
cuda_was_lost_in_fork: Callable[[], bool] = torch.cuda._is_in_bad_fork


def apply_to_module(module: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Convert parameters, gradients and buffers the way `Module.to` does, with each subclass's own bookkeeping."""
    module._apply(convert)


def inner_tensors(tensor: torch.Tensor) -> dict[str, torch.Tensor] | None:
    """The tensors that a wrapper subclass such as DTensor holds, or None for any other tensor."""
    if not is_traceable_wrapper_subclass(tensor):
        return None
    parts = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {name: part for name, part in parts.items() if isinstance(part, torch.Tensor)}


def rewrap(tensor: Any, inner: dict[str, torch.Tensor]) -> torch.Tensor:
    """A wrapper like `tensor`, around other inner tensors."""
    names, context = tensor.__tensor_flatten__()
    parts = {name: inner.get(name, getattr(tensor, name)) for name in names}
    wrapper: torch.Tensor = type(tensor).__tensor_unflatten__(parts, context, tensor.size(), tensor.stride())
    return wrapper


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that hold a sparse tensor's bytes."""
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []
