"""Opening one checkpoint file, and telling its format by its contents, not by its name."""

import os
from pathlib import Path
from typing import IO, Any

from torch_memkit._compat import saving
from torch_memkit._native import _C
from torch_memkit.weights._pickles import read_pickle, starts_pickle
from torch_memkit.weights._safetensors import read_safetensors, starts_safetensors

# Sound files that are mistaken for checkpoints, by how they start.
_OTHER_FORMATS = {
    b"\x1f\x8b\x08": "it is compressed with gzip. Unpack it first.",
    b"GGUF": "it is a GGUF file. Give it to from_pretrained as `gguf_file`.",
}


def read_file(path: Path) -> Any:
    """What the file holds, with lazy tensors where its format allows."""
    with open_regular(path) as file:
        # Before anything is read, so that a change from here on is noticed.
        stable = watch(file, path.absolute())
        start = file.read(64)
        file.seek(0)
        try:
            if b"version https://git-lfs" in start:
                raise ValueError("it is a Git LFS pointer, not the weights. Run `git lfs pull`.")
            if starts_safetensors(start):
                return read_safetensors(file, stable)
            if starts_pickle(start):
                return read_pickle(file, stable)
            unknown = "it is neither a safetensors file nor one from torch.save." if start else "it is empty."
            raise ValueError(next((why for magic, why in _OTHER_FORMATS.items() if start.startswith(magic)), unknown))
        except ValueError as error:
            raise ValueError(f"cannot read {path}: {error}") from error


def watch(file: IO[bytes], path: Path) -> "_C.StableFile":
    """What tensors are bound to. It keeps the file's present bytes, also when they are saved over."""
    saving.open_files_late()
    return _C.StableFile.watch(file.fileno(), os.fsencode(path))


def open_regular(path: Path) -> IO[bytes]:
    if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
        raise ValueError(f"cannot read {path}: it is not a regular file.")
    return path.open("rb")
