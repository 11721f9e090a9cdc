"""Recording where the memory of a block of code goes."""

from torch_memkit.tracking._track import MemoryRecord, track

__all__ = ["MemoryRecord", "track"]
