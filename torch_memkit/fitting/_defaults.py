"""The size of a budget and its spill folder, from what the user has given."""

import os
import tempfile
from pathlib import Path

import torch

from torch_memkit._device import share_of_free
from torch_memkit._native import _C
from torch_memkit._warn import warn

PREFETCH = 8
# Of what is free. Real memory may exceed a budget by 15%, and libraries take some of their own.
SHARE_OF_FREE, _LIBRARIES = 0.8, 256 << 20


def default_budget(device: torch.device, own_bytes: int) -> int:
    """`own_bytes` are those that the model's weights take there already."""
    free = share_of_free(device) + own_bytes
    return int(SHARE_OF_FREE * max(free - _LIBRARIES, free // 2))


def spill_folder(spill_dir: str | os.PathLike[str] | None) -> bytes:
    folder = Path(tempfile.gettempdir() if spill_dir is None else spill_dir).expanduser().absolute()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"spill_dir must be a folder, and {folder} is not.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise type(error)(f"cannot write in the spill_dir {folder}: {error.strerror}.") from None
    if not _C.is_dry_thread() and not _C.is_on_disk(os.fsencode(folder)):
        warn(f"{folder} is itself memory (tmpfs), so what is moved there frees none. Give a spill_dir on a disk.")
    return os.fsencode(folder)
