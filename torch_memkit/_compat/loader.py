"""The insides of torch's DataLoader."""

import copy
from typing import Any, TypeVar

import torch
from torch._utils import ExceptionWrapper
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

__all__ = ["collate_tensor_fn", "collate_with", "default_collate_fn_map", "pin_batch"]

_Batch = TypeVar("_Batch")

number_collators: dict[Any, torch.dtype | None] = {collate_int_fn: None, collate_float_fn: torch.float64}
# The one for arrays hands them on to the one for tensors.
collators_that_make_no_tensor = (collate_numpy_array_fn, collate_str_fn)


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
