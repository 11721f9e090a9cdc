"""Where the extension keeps its proofs that an operator may be split: a folder for all that chooses a kernel."""

import contextlib
import hashlib
import os
import re
from pathlib import Path

import torch

from torch_memkit._native import build

# It names another place than the cache. If it is empty, no proof is kept.
FOLDER_VARIABLE = "TORCH_MEMKIT_PROOFS"
_READ_BY_KERNELS = re.compile(
    r"MKL|DNNL|ONEDNN|OMP|KMP|GOMP|OPENBLAS|ATEN|CUBLAS|CUDA|CUDNN|NVIDIA|PYTORCH|TORCH_(?!MEMKIT)"
)
_LIBRARY = re.compile(rb"/\S*(?:blas|mkl|dnnl|omp|torch_c|cudart)[^/\s]*\.so[.\d]*$", re.MULTILINE)
_ABOUT_THE_PROCESSOR = re.compile(
    r"^(?:vendor_id|cpu family|model|cache size|flags|Features|CPU \w+)\b.*", re.MULTILINE
)


def folder_for(device: torch.device) -> bytes:
    """Empty if no proof is to be kept, or the machine cannot be told from another."""
    library = build.library_path()
    if root := os.environ.get(FOLDER_VARIABLE, str(library.parent / "proofs")):
        with contextlib.suppress(OSError):
            facts = library.name, _processor(device), _libraries(), _variables()
            return os.fsencode(Path(root, hashlib.sha256(repr(facts).encode()).hexdigest()[:32]))
    return b""


def _processor(device: torch.device) -> object:
    if device.type == "cpu":
        kinds = set(_ABOUT_THE_PROCESSOR.findall(Path("/proc/cpuinfo").read_text()))
        return sorted(kinds), len(os.sched_getaffinity(0))
    card = torch.cuda.get_device_properties(device)
    return card.name, card.major, card.minor, card.multi_processor_count, _cudnn_version()


def _cudnn_version() -> object:
    """Its parts are loaded as they are needed, so the mapped libraries would differ from one moment to the next."""
    return torch.backends.cudnn.version()


def _libraries() -> list[tuple[bytes, int, int]]:
    paths = sorted(set(_LIBRARY.findall(Path("/proc/self/maps").read_bytes())))
    return [(path, (status := os.stat(path)).st_size, status.st_mtime_ns) for path in paths]


def _variables() -> list[tuple[str, str]]:
    return sorted(item for item in os.environ.items() if _READ_BY_KERNELS.match(item[0]))
