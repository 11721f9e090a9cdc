"""Whether this process can pin, and the allocator of the pinned stream role."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torch.utils.data import get_worker_info

from torch_memkit import _native, _supported
from torch_memkit._device import accelerator, is_nvidia
from torch_memkit._warn import warn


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


@functools.cache
def pool() -> ModuleType | None:
    """The extension, if its pool can serve. Otherwise pinning is torch's own, or not possible at all."""
    return _native.optional_extension() if has_pool() else None


def call_in_role(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call something that asks torch for pinned memory, and serve that from the pool if there is one."""
    native = pool()
    return native.call_in_role(function, args, kwargs) if native else function(*args, **kwargs)


@contextlib.contextmanager
def pinned_role(enabled: bool) -> Iterator[None]:
    """Choose whether this thread's factory functions take CPU memory from the pool."""
    if enabled:
        _supported.require("lazy_alloc")  # Factories are caught by the same kernel.
    native = _native.extension() if enabled else _native.loaded_extension()
    outer = native is not None and native.exchange_pinned(enabled)
    try:
        yield
    finally:
        if native is not None:
            native.exchange_pinned(outer)


@functools.cache
def _warn_no_accelerator() -> None:
    warn("torch-memkit found no accelerator, so pinning returns ordinary memory.")


os.register_at_fork(after_in_child=pool.cache_clear)
