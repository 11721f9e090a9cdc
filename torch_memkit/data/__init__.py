"""Loading batches into pinned memory, and onto a device."""

from torch_memkit.data._collate import collate
from torch_memkit.data._loader import DataLoader
from torch_memkit.data._prefetch import prefetch

__all__ = ["DataLoader", "collate", "prefetch"]
