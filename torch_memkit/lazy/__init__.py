"""Tensors that get their storage on first access."""

from torch_memkit.lazy._context import is_lazy, lazy_alloc
from torch_memkit.lazy._materialize import materialize

__all__ = ["is_lazy", "lazy_alloc", "materialize"]
