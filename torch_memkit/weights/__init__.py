"""Weights that live in a file, and are resident only while they are needed."""

from torch_memkit.weights._load import lazy_load
from torch_memkit.weights._offload import offload_weights

__all__ = ["lazy_load", "offload_weights"]
