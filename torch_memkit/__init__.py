"""Tensor memory utilities for PyTorch, with results that are bit-identical to plain PyTorch."""

from torch_memkit import pinned
from torch_memkit.checkpoint import auto_checkpoint
from torch_memkit.data import DataLoader, collate, prefetch
from torch_memkit.graph import schedule
from torch_memkit.lazy import is_lazy, lazy_alloc, materialize
from torch_memkit.pinned._tensors import empty, pin, pin_, unpin_
from torch_memkit.streams import (
    allocation_stream,
    free,
    pinned_alloc,
    record_stream,
    stream_role,
    stream_safe,
    to_device,
)
from torch_memkit.trace import replay
from torch_memkit.tracking import track
from torch_memkit.weights import lazy_load, offload_weights

__all__ = [
    "DataLoader",
    "allocation_stream",
    "auto_checkpoint",
    "collate",
    "empty",
    "free",
    "is_lazy",
    "lazy_alloc",
    "lazy_load",
    "materialize",
    "offload_weights",
    "pin",
    "pin_",
    "pinned",
    "pinned_alloc",
    "prefetch",
    "record_stream",
    "replay",
    "schedule",
    "stream_role",
    "stream_safe",
    "to_device",
    "track",
    "unpin_",
]
