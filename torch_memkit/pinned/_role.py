"""Whether this process can pin, and the allocator of the pinned stream role."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch.utils.data import get_worker_info

from torch_memkit import _native, _supported
from torch_memkit._device import accelerator, is_nvidia, per_process
from torch_memkit._native import _C
from torch_memkit._warn import warn

T = TypeVar("T")


def can_pin() -> bool:
    """Whether memory can be page-locked here. On a machine with no accelerator, warns once."""
    if accelerator() is not None:
        return True
    if get_worker_info() is None:
        _warn_no_accelerator()
    return False


def has_pool() -> bool:
    """Whether the accelerator is one that the pool can lock memory for. Warns as `can_pin` does."""
    return can_pin() and is_nvidia()


@per_process
def pool_serves() -> bool:
    """If not, pinning is torch's own, or not possible at all."""
    return has_pool() and _native.is_available()


def call_in_role(function: Callable[..., T], args: tuple[object, ...], kwargs: dict[str, object]) -> T:
    """Call something that asks torch for pinned memory, and serve that from the pool if there is one."""
    return _C.call_in_role(function, args, kwargs) if pool_serves() else function(*args, **kwargs)


@contextlib.contextmanager
def pinned_role(enabled: bool) -> Iterator[None]:
    """Choose whether this thread's factory functions take CPU memory from the pool."""
    if enabled:
        _supported.require("lazy_alloc")  # Factories are caught by the same kernel.
    if not _native.is_loaded():
        yield
        return
    outer = _C.exchange_pinned(enabled)
    try:
        yield
    finally:
        _C.exchange_pinned(outer)


@functools.cache
def _warn_no_accelerator() -> None:
    warn("torch-memkit found no accelerator, so pinning returns ordinary memory.")
