"""The workspace that torch gives to cuBLAS."""

import ctypes
import functools
import os
import re
from pathlib import Path

import torch

_SETTING = "TORCH_CUBLAS_WORKSPACE_CACHE"
_ASKS_FOR_SETTING = "_ZN2at4cuda33isCUDABlasWorkspaceCachingEnabledEv"


def is_workspace_kept() -> bool:
    """Whether each thread keeps one. Torch 2.16 takes a new one in each matrix product, unless it is told otherwise."""
    return os.environ.get(_SETTING) == "1" or _is_kept_by_default()


def workspace_bytes(capability: tuple[int, int]) -> int:
    """From sizes in KiB and counts, as CUBLAS_WORKSPACE_CONFIG gives them."""
    default = ":4096:8" if capability[0] >= 9 else ":4096:2:16:8"
    pattern = re.compile(r":(\d+):(\d+)")
    pairs = pattern.findall(os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")) or pattern.findall(default)
    return sum(int(size) * int(count) for size, count in pairs) << 10


def bytes_of_each_product(device: torch.device) -> int:
    """The workspace that a matrix product on `device` takes and gives back."""
    if device.type != "cuda" or is_workspace_kept():
        return 0
    return workspace_bytes(torch.cuda.get_device_capability(device))


@functools.cache
def _is_kept_by_default() -> bool:
    try:
        ask = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"))[_ASKS_FOR_SETTING]
    except (OSError, AttributeError):  # This torch has no CUDA, or has no choice.
        return True
    ask.restype = ctypes.c_bool
    return bool(ask())
