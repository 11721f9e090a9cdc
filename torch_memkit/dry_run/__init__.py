"""Running code with placeholders for its tensors: no memory, no arithmetic, and no need for a GPU."""

from torch_memkit.dry_run._files import diverted, for_real
from torch_memkit.dry_run._run import DryRun, current, running

__all__ = ["DryRun", "current", "diverted", "for_real", "running"]
