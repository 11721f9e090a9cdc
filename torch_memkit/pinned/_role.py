"""Whether this process can pin, and the allocator of the pinned stream role."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import get_worker_info

from torch_memkit import _compat, _native


def accelerator() -> torch.device | None:
    """The accelerator that this process may use. A DataLoader worker must never start one."""
    return None if get_worker_info() is not None or _compat.cuda_was_lost_in_fork() else _installed_accelerator()


def can_pin() -> bool:
    """Whether memory can be page-locked here. On a machine with no accelerator, warns once."""
    if accelerator() is not None:
        return True
    if get_worker_info() is None:
        _warn_no_accelerator()
    return False


def has_pool() -> bool:
    """Whether the accelerator is one that the pool can lock memory for. Warns as `can_pin` does."""
    return can_pin() and _is_cuda()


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
    native = _native.extension() if enabled else _native.loaded_extension()
    outer = native is not None and native.exchange_pinned(enabled)
    try:
        yield
    finally:
        if native is not None:
            native.exchange_pinned(outer)


@functools.cache
def _installed_accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None


@functools.cache
def _is_cuda() -> bool:
    return _installed_accelerator() == torch.device("cuda")


@functools.cache
def _warn_no_accelerator() -> None:
    warnings.warn("torch-memkit found no accelerator, so pinning returns ordinary memory.", stacklevel=4)
