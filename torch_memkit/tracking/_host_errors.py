"""Recognizing that the host has run out of memory. Unlike CUDA's allocator, the CPU's tells nobody but its caller."""

import re
import resource
from pathlib import Path

import torch

from torch_memkit import _host
from torch_memkit._compat.operators import is_out_of_host_memory


def refused_bytes(error: BaseException | None) -> int | None:
    """What was asked for, or 0 if the error does not say. None if neither it nor its causes are about host memory."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, RuntimeError) and is_out_of_host_memory(error):
            size = re.search(r"allocate (\d+) bytes", str(error))
            return min(int(size[1]), 2**62) if size else 0
        if isinstance(error, MemoryError) or (
            isinstance(error, torch.OutOfMemoryError) and not torch.cuda.is_initialized()
        ):
            return 0
        error = error.__cause__ or error.__context__
    return None


def free_bytes(requested: int) -> int:
    """What was left when `requested` bytes were refused."""
    free = _host.free_memory(with_swap=True)
    used = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    for limit, field in (resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData"):
        if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            free = min(free, max(most - int(used.get(field, 0)) * 1024, 0))
    return min(free, requested - 1) if requested else free
