"""Copies between host and device, on the copy streams."""

import functools
import os
import tempfile
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from torch_memkit import _nested
from torch_memkit._device import Device, accelerator_device, current_stream
from torch_memkit._native import _C
from torch_memkit.pinned._pool import own_free_bytes, share_for_offloading
from torch_memkit.streams._lifetimes import record_stream
from torch_memkit.streams._roles import role_stream

T = TypeVar("T")

# A default budget on the CPU leaves about an eighth of the free memory. Pages on their way to the disk may take half.
_FREE_OVER_DIRTY, _LEAST_DIRTY = 16, 16 << 20


def to_device(obj: T, device: Device, *, non_blocking: bool = False) -> T:
    """Move the tensors in `obj` on the h2d or d2h stream, ordered against the current stream and protected for it.

    Unless `non_blocking`, a download is complete on return, and the source of an upload may be written again.
    """
    target = accelerator_device(device) or torch.device(device)
    unfinished: set[torch.Stream] = set()

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if can_upload(tensor, target):
            if tensor.is_pinned():
                unfinished.add(role_stream("h2d", target))
            return _upload(tensor, target)
        if target.type == "cpu" and _is_bare(tensor) and accelerator_device(tensor.device) is not None:
            unfinished.add(role_stream("d2h", tensor.device))
            return _download(tensor)
        return tensor.to(target)

    moved = _nested.map_tensors(move, obj, other=functools.partial(move_itself, target))
    if not non_blocking:
        for stream in unfinished:
            stream.synchronize()
    return moved


def can_upload(tensor: torch.Tensor, device: torch.device) -> bool:
    return tensor.is_cpu and _is_bare(tensor) and accelerator_device(device) is not None


def _is_bare(tensor: torch.Tensor) -> bool:
    """A subclass may carry attributes, which only its own `to` knows how to keep."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and _nested.is_plain(tensor)


def move_itself(device: torch.device, item: Any) -> Any:
    """An object with its own `to` knows best what to move: a PackedSequence keeps its sizes on the host."""
    if isinstance(item, Mapping | type) or not callable(getattr(item, "to", None)):
        return NotImplemented
    return item.to(device)


def start_engine(device: torch.device) -> None:
    """Tell the transfer engine where bytes may wait, and of an accelerator's copy streams."""
    most_dirty = max(own_free_bytes() // _FREE_OVER_DIRTY, _LEAST_DIRTY)
    _C.set_homes(folder=os.fsencode(tempfile.gettempdir()), pinned_share=share_for_offloading(), most_dirty=most_dirty)
    if device.type != "cpu" and not _C.is_dry_thread():
        _give_streams(device)


@functools.cache
def _give_streams(device: torch.device) -> None:
    _C.start_engine(upload=role_stream("h2d", device), download=role_stream("d2h", device))


def start_upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Queue the copy on the h2d stream, which owns the result. Nothing waits for it yet."""
    _give_streams(device)
    return _C.upload(tensor, device)


def start_upload_into(target: torch.Tensor, tensor: torch.Tensor) -> torch.Event:
    """Queue the copy on the h2d stream, in its turn on the current one. The event marks its end."""
    user, h2d = current_stream(target.device), role_stream("h2d", target.device)
    _give_streams(target.device)
    h2d.wait_stream(user)
    _C.upload_into(target, tensor)
    user.wait_stream(h2d)
    return h2d.record_event()


def _upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    user, h2d = current_stream(device), role_stream("h2d", device)
    if tensor.is_pinned():
        # A download may still be writing it.
        h2d.wait_stream(user)
        h2d.wait_stream(role_stream("d2h", device))
    moved = start_upload(tensor, device)
    user.wait_stream(h2d)
    # The memory belongs to h2d, whose next upload would otherwise take it while the user's stream still reads it.
    record_stream(moved, user)
    return moved


def _download(tensor: torch.Tensor) -> torch.Tensor:
    user, d2h = current_stream(tensor.device), role_stream("d2h", tensor.device)
    _give_streams(tensor.device)
    d2h.wait_stream(user)
    moved = _C.download(tensor)
    # The user's next operator may write the source in place, and synchronizing that stream must cover the copy.
    user.wait_stream(d2h)
    # The source may belong to a third stream, which would otherwise reuse it as soon as it is dropped.
    record_stream(tensor, d2h)
    return moved
