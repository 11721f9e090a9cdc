"""The accelerator that this process may use, and the memory that is free."""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from torch.utils.data import get_worker_info

from torch_memkit import _compat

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


def free_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
        return torch.accelerator.get_memory_info(device)[0] + cached
    fields = dict(re.findall(r"(\w+): +(\d+) kB", Path("/proc/meminfo").read_text()))
    free = (int(fields["MemAvailable"]) + int(fields["SwapFree"])) * 1024
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # No such container, or no limit.
            free = min(free, int(Path(limit).read_text()))
    return free
