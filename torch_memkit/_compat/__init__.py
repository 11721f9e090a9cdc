"""Every use of a private torch API."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._utils import ExceptionWrapper
from torch.hub import tqdm as progress_bar  # type: ignore[attr-defined]  # tqdm if installed, else torch's own.
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.data import DataLoader
from torch.utils.data._utils import MP_STATUS_CHECK_INTERVAL
from torch.utils.data._utils.collate import collate as collate_with
from torch.utils.data._utils.collate import (
    collate_float_fn,
    collate_int_fn,
    collate_numpy_array_fn,
    collate_str_fn,
    collate_tensor_fn,
    default_collate_fn_map,
)
from torch.utils.data._utils.pin_memory import pin_memory as pin_batch
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

__all__ = ["collate_tensor_fn", "collate_with", "default_collate_fn_map", "pin_batch", "progress_bar"]

_Batch = TypeVar("_Batch")

number_collators: dict[Any, torch.dtype | None] = {collate_int_fn: None, collate_float_fn: torch.float64}
# The one for arrays hands them on to the one for tensors.
collators_that_make_no_tensor = (collate_numpy_array_fn, collate_str_fn)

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


def can_swap_impl(tensor: Any) -> bool:
    """Whether only its Python object refers to the tensor. A live autograd graph does too."""
    return bool(tensor._use_count() == 1)


def swap_impl(first: torch.Tensor, second: torch.Tensor) -> None:
    """Exchange the tensors inside two Python objects, which keep their class, attributes and weak references."""
    torch._C._swap_tensor_impl(first, second)


def offset_in_checkpoint(meta_tensor: torch.Tensor) -> int | None:
    """Where its storage lies in the file, for a tensor that `torch.load` has put on the meta device."""
    return getattr(meta_tensor.untyped_storage(), "_checkpoint_offset", None)


def with_settings(loader: DataLoader[Any], **settings: Any) -> DataLoader[Any]:
    """A copy of `loader` with other settings, to build one of torch's iterators from."""
    changed = copy.copy(loader)
    vars(changed).update(settings)
    return changed


class WorkerIterator(_MultiProcessingDataLoaderIter):
    """Torch's iterator over workers, with its samplers, seeds and error handling, and two hooks."""

    def _received(self, message: Any) -> Any:
        """Turns what a worker's `collate_fn` returned into the batch. Also sees those that are thrown away."""
        raise NotImplementedError

    def _stopped(self) -> None:
        """Called once the workers have exited."""
        raise NotImplementedError

    def _try_get_data(self, timeout: float = MP_STATUS_CHECK_INTERVAL) -> Any:
        arrived, item = super()._try_get_data(timeout)
        if not arrived:
            return arrived, item
        try:
            return arrived, (item[0], self._received(item[1]))
        except Exception:
            return arrived, (item[0], ExceptionWrapper(where="while receiving a batch"))

    def _shutdown_workers(self) -> None:
        # The constructor may have failed before there was anything to shut down.
        if hasattr(self, "_workers"):
            super()._shutdown_workers()
        self._stopped()


class DataLoaderBase(DataLoader[_Batch]):
    """Torch's loader, with a hook for making its iterator."""

    def _make_iterator(self) -> Any:
        raise NotImplementedError

    def _plain_iterator(self, **settings: Any) -> Any:
        return DataLoader._get_iterator(with_settings(self, **settings) if settings else self)

    def _get_iterator(self) -> Any:
        return self._make_iterator()
