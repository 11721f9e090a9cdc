"""A role picks a stream and an allocator."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Literal, get_args

import torch

from torch_memkit._device import Device, accelerator_device, current_stream
from torch_memkit.pinned import _role

Role = Literal["compute", "h2d", "d2h", "pinned"]

_creating = threading.Lock()


@contextlib.contextmanager
def stream_role(role: Role, device: Device | None = None) -> Iterator[torch.Stream | None]:
    """Run the block on the device's stream for `role`, and yield that stream, or None without an accelerator.

    "compute" is the default stream, and "h2d" and "d2h" are two copy streams. "pinned" stays on the current stream
    and makes factory functions take CPU memory from the pinned pool. Switching streams orders nothing.
    """
    if role not in get_args(Role):
        raise ValueError(f"the role must be one of {', '.join(map(repr, get_args(Role)))}, not {role!r}.")
    pinned = role == "pinned" and _role.has_pool()
    place = accelerator_device(device)
    with _role.pinned_role(pinned):
        if place is None or role == "pinned":
            yield None if place is None else current_stream(place)
            return
        with use_stream(role_stream(role, place)) as stream:
            yield stream


def pinned_alloc() -> contextlib.AbstractContextManager[torch.Stream | None]:
    """`stream_role("pinned")`: CPU tensors from factory functions inside are born pinned."""
    return stream_role("pinned")


def role_stream(role: Role, device: torch.device) -> torch.Stream:
    with _creating:
        return _role_stream(role, device)


@contextlib.contextmanager
def use_stream(stream: torch.Stream) -> Iterator[torch.Stream]:
    with torch.get_device_module(stream.device).stream(stream):
        yield stream


@functools.cache
def _role_stream(role: Role, device: torch.device) -> torch.Stream:
    backend = torch.get_device_module(device)
    # Torch deals streams from a small pool for each priority. Few programs use the high one, so these are not shared.
    stream: torch.Stream = backend.default_stream(device) if role == "compute" else backend.Stream(device, priority=-1)
    return stream
