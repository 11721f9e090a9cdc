"""Loading batches into pinned memory."""

from torch_memkit.data._collate import collate

__all__ = ["collate"]
