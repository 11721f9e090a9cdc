"""Tensor memory utilities for PyTorch, with results that are bit-identical to plain PyTorch."""

from torch_memkit._supported import importing as _importing

with _importing(globals(), "pinned", "empty", "pin", "pin_", "unpin_"):
    from torch_memkit import pinned
    from torch_memkit.pinned._tensors import empty, pin, pin_, unpin_
with _importing(globals(), "budget"):
    from torch_memkit.budgeting import budget
with _importing(globals(), "auto_checkpoint"):
    from torch_memkit.checkpoint import auto_checkpoint
with _importing(globals(), "DataLoader", "collate", "prefetch", "share"):
    from torch_memkit.data import DataLoader, collate, prefetch, share
with _importing(globals(), "fit"):
    from torch_memkit.fitting import fit
with _importing(globals(), "schedule"):
    from torch_memkit.graph import schedule
with _importing(globals(), "is_lazy", "lazy_alloc", "materialize"):
    from torch_memkit.lazy import is_lazy, lazy_alloc, materialize
with _importing(
    globals(), "allocation_stream", "free", "pinned_alloc", "record_stream", "stream_role", "stream_safe", "to_device"
):
    from torch_memkit.streams import (
        allocation_stream,
        free,
        pinned_alloc,
        record_stream,
        stream_role,
        stream_safe,
        to_device,
    )
with _importing(globals(), "replay"):
    from torch_memkit.trace import replay
with _importing(globals(), "track"):
    from torch_memkit.tracking import track
with _importing(globals(), "from_pretrained", "lazy_load", "load", "offload_weights"):
    from torch_memkit.weights import from_pretrained, lazy_load, load, offload_weights

__all__ = [
    "DataLoader",
    "allocation_stream",
    "auto_checkpoint",
    "budget",
    "collate",
    "empty",
    "fit",
    "free",
    "from_pretrained",
    "is_lazy",
    "lazy_alloc",
    "lazy_load",
    "load",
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
    "share",
    "stream_role",
    "stream_safe",
    "to_device",
    "track",
    "unpin_",
]
