"""Loading batches into pinned memory, and onto a device, from one copy of the dataset."""

from torch_memkit.data._collate import collate
from torch_memkit.data._loader import DataLoader
from torch_memkit.data._prefetch import prefetch
from torch_memkit.data._share import share

__all__ = ["DataLoader", "collate", "prefetch", "share"]
