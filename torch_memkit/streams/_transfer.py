"""Copies between host and device, on the copy streams."""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from torch_memkit import _nested
from torch_memkit._device import Device, accelerator_device, current_stream
from torch_memkit.pinned import _role
from torch_memkit.streams._lifetimes import record_stream
from torch_memkit.streams._roles import role_stream, use_stream

T = TypeVar("T")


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


def _is_one_block(tensor: torch.Tensor) -> bool:
    """Whether its bytes can be copied as they lie. `empty_like` keeps the strides of just those that have no gaps."""
    if tensor.is_conj() or tensor.is_neg():
        return False
    return tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride()


def move_itself(device: torch.device, item: Any) -> Any:
    """An object with its own `to` knows best what to move: a PackedSequence keeps its sizes on the host."""
    if isinstance(item, Mapping | type) or not callable(getattr(item, "to", None)):
        return NotImplemented
    return item.to(device)


def start_upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Queue the copy on the h2d stream, which owns the result. Nothing waits for it yet."""
    pinned = tensor.is_pinned()
    if not (pinned and _is_one_block(tensor)):
        if pinned:  # The host gathers it now, so a download into it must have ended.
            current_stream(device).synchronize()
            role_stream("d2h", device).synchronize()
        # With the strides that the result will have, so that a slice does not pin its gaps.
        tensor = _pinned_like(tensor).copy_(tensor)
    with use_stream(role_stream("h2d", device)):
        return tensor.to(device, non_blocking=True)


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
    moved = _pinned_like(tensor)
    d2h.wait_stream(user)
    with use_stream(d2h):
        moved.copy_(tensor, non_blocking=True)
    # The user's next operator may write the source in place, and synchronizing that stream must cover the copy.
    user.wait_stream(d2h)
    # The source may belong to a third stream, which would otherwise reuse it as soon as it is dropped.
    record_stream(tensor, d2h)
    return moved


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    pinned: torch.Tensor = _role.call_in_role(torch.empty_like, (tensor,), {"device": "cpu", "pin_memory": True})
    return pinned
