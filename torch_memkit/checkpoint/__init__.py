"""Training within a memory budget, by recomputing as little as possible."""

from torch_memkit.checkpoint._plan import CheckpointPlan, auto_checkpoint

__all__ = ["CheckpointPlan", "auto_checkpoint"]
