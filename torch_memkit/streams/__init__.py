"""Streams by role, copies on them, and memory that is safe to drop while they run."""

from torch_memkit.streams._lifetimes import allocation_stream, free, record_stream, stream_safe
from torch_memkit.streams._roles import pinned_alloc, stream_role
from torch_memkit.streams._transfer import to_device

__all__ = ["allocation_stream", "free", "pinned_alloc", "record_stream", "stream_role", "stream_safe", "to_device"]
