"""One budget for all the tensors of a process."""

from torch_memkit.budgeting._budget import Budget, budget

__all__ = ["Budget", "budget"]
