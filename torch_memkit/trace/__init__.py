"""Replaying PyTorch execution traces."""

from torch_memkit.trace._replay import replay
from torch_memkit.trace._report import ReplayReport

__all__ = ["ReplayReport", "replay"]
