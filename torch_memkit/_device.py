"""The accelerator that this process may use, and the memory that is free."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import ClassVar, TypeVar

import torch
from torch.utils.data import get_worker_info

from torch_memkit import _compat, _host
from torch_memkit._native import _C

Device = torch.device | str | int
T = TypeVar("T")


def per_process(function: Callable[[], T]) -> Callable[[], T]:
    """Caches a function's result, which a forked child works out again. The extension's part is in `fork.cpp`."""
    cached = functools.cache(function)
    os.register_at_fork(after_in_child=cached.cache_clear)
    return cached


@per_process
def accelerator() -> torch.device | None:
    """None if there is none, and in a DataLoader worker, which must never start one."""
    if get_worker_info() is not None or _compat.cuda_was_lost_in_fork() or not torch.accelerator.is_available():
        return None
    return torch.accelerator.current_accelerator()


def is_nvidia() -> bool:
    """ROCm's devices are called "cuda" too, but its driver has other calls."""
    return accelerator() == torch.device("cuda") and torch.version.hip is None


def accelerator_device(device: Device | None) -> torch.device | None:
    """`device` with its index, or None if it is not on an accelerator that this process can use."""
    usable = accelerator()
    if usable is None:
        return None
    place = usable if device is None else torch.device(device)
    if place.type != usable.type:
        return None
    return torch.device(place.type, torch.accelerator.current_device_index() if place.index is None else place.index)


def current_stream(device: torch.device) -> torch.Stream:
    """As the backend's own class, which is what users compare it with."""
    stream: torch.Stream = torch.get_device_module(device).current_stream(device)
    return stream


def free_bytes(device: torch.device, *, with_swap: bool = False) -> int:
    """What this process could still allocate on `device`, if no other process took any of it."""
    if device.type == "cpu":
        return _host.free_memory(with_swap=with_swap)
    allocated = torch.accelerator.memory_allocated(device)
    unreserved, total = torch.accelerator.get_memory_info(device)
    free = unreserved + torch.accelerator.memory_reserved(device) - allocated
    if device.type == "cuda":
        free = min(free, max(int(torch.cuda.get_per_process_memory_fraction(device) * total) - allocated, 0))
    return free


def share_of_free(device: torch.device) -> int:
    """The part of `free_bytes` that this process may plan on. The ranks on a machine share its host memory."""
    return free_bytes(device) // (_host.local_ranks() if device.type == "cpu" else 1)


class ExpandableSegments:
    """While one lives, CUDA's allocator grows and shrinks its segments, so that it reserves about what tensors take.

    A user who has set the allocator's options keeps them, and so does a driver that cannot map memory in pieces.
    """

    _alive: ClassVar["weakref.WeakSet[ExpandableSegments]"] = weakref.WeakSet()

    def __init__(self, device: torch.device) -> None:
        has_options = any(os.environ.get(f"PYTORCH_{kind}ALLOC_CONF") for kind in ("", "CUDA_"))
        is_native = is_nvidia() and torch.cuda.get_allocator_backend() == "native"
        if is_native and not has_options and _C.has_virtual_memory(device):
            _compat.set_allocator_options("expandable_segments:True")
            self._alive.add(self)
            weakref.finalize(self, self._end).atexit = False

    @classmethod
    def _end(cls) -> None:
        if not list(cls._alive):
            _compat.set_allocator_options("expandable_segments:False")
