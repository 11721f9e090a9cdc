"""What `torch-memkit run` does inside each process of the program, once that has imported torch."""

import atexit
import os
import sys

import torch

from torch_memkit.budgeting import Budget, budget


def begin(size: int | None, device: str | None, spill_dir: str, first_process: int) -> None:
    # A launcher may hide the GPUs from some of its processes.
    if device is not None and torch.device(device).type == "cuda" and not torch.cuda.device_count():
        return
    atexit.register(_summarize, budget(size, device=device, spill_dir=spill_dir), os.getpid(), first_process)


def _summarize(handle: Budget, process: int, first_process: int) -> None:
    """A launcher, a helper or a loader's worker has nothing to say, unless its budget has had work to do."""
    rank = os.environ.get("RANK")
    is_main = process == first_process or (rank is not None and handle.peak_bytes > 0)
    if os.getpid() == process and (is_main or handle.moved_bytes) and not sys.stderr.closed:
        who = "torch-memkit" if rank is None else f"torch-memkit, rank {rank}"
        # One write, so that the summaries of several ranks do not mix.
        sys.stderr.write("".join(f"{who}: {line}\n" for line in str(handle).splitlines()))
