"""Reordering an fx graph so that its tensors die early."""

from torch_memkit.graph._schedule import schedule

__all__ = ["schedule"]
