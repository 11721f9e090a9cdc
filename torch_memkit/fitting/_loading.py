"""While a budget lives, the tensors that `torch.load` reads belong to it, so that resuming keeps to it.

Torch keeps every storage that it has read until the load ends. So each one's memory is moved into the pool as soon as
its first tensor is made, and the tensors are made over that.
"""

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import get_worker_info

from torch_memkit._compat import serialization
from torch_memkit._native import _C

AccountFinder = Callable[[torch.device], "_C.Account | None"]

# Counters and generator states are not worth moving, and some of their readers want plain tensors.
_SMALLEST_STORAGE = 16 << 10

_owners: list[AccountFinder] = []
_patches = contextlib.ExitStack()


class _Local(threading.local):
    # During a load, each emptied storage by its id, with a tensor of the bytes that it had.
    moved: dict[int, tuple["weakref.ref[torch.UntypedStorage]", torch.Tensor]] | None = None


_local = _Local()


def own_loaded_tensors(owner: AccountFinder) -> Callable[[], None]:
    """Until the result is called. Of several budgets on one device, the one that began last owns them."""
    if not _owners:
        _patches.enter_context(serialization.around_load(_load))
        _patches.enter_context(serialization.around_tensor_of_storage(_make_tensor))
    _owners.append(owner)

    def end() -> None:
        _owners[:] = [other for other in _owners if other is not owner]
        if not _owners:
            _patches.close()

    return end


def _load(load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if get_worker_info() is not None or _C.is_dry_thread():
        return load(*args, **kwargs)
    outer, _local.moved = _local.moved, {}
    moved = _local.moved
    try:
        loaded = load(*args, **kwargs)
    finally:
        _local.moved = outer
    # A file may hold a storage by itself, beside tensors over it.
    if any(reference() is not None for reference, _ in moved.values()):
        gc.collect()
    for reference, whole in moved.values():
        if (storage := reference()) is not None:
            _C.share_memory_with(storage, whole)
    return loaded


def _make_tensor(
    original: Callable[..., torch.Tensor], typed: Any, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    storage, moved = serialization.untyped(typed), _local.moved
    if moved is None or (id(storage) not in moved and (account := _account_for(storage)) is None):
        return original(typed, offset, shape, strides)
    if id(storage) not in moved:
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        if (
            _C.is_lazy(whole)
            or _C.has_foreign_memory(whole)
            or _C.count_owners(whole) > 1
            or whole.nbytes % typed.dtype.itemsize
        ):
            return original(typed, offset, shape, strides)
        assert account is not None
        moved[id(storage)] = weakref.ref(storage), account.make_cell_of(whole)
    # `data` makes it no view, as a loaded tensor is none.
    return moved[id(storage)][1].view(typed.dtype).as_strided(shape, strides, offset).data


def _account_for(storage: torch.UntypedStorage) -> "_C.Account | None":
    if storage.nbytes() < _SMALLEST_STORAGE or storage.device.type == "meta":
        return None
    return next(filter(None, (owner(storage.device) for owner in reversed(_owners))), None)
