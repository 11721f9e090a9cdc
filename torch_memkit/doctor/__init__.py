"""`torch-memkit doctor`: each tool against plain torch, on the user's own machine."""

from torch_memkit.doctor._report import run

__all__ = ["run"]
