"""Saving placeholders with `torch.save` and safetensors.

Such a file is as long as the real one would be, and can be loaded again. Its placeholders are holes, so a checkpoint
of any size takes no room and no time. It goes to the scratch folder even from a thread, or into a cache, whose other
files are written for real.
"""

import bisect
import contextlib
import ctypes
import functools
import importlib.util
import json
import os
import stat
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from torch_memkit._compat import saving
from torch_memkit._compat.patches import replaced
from torch_memkit._native import _C
from torch_memkit._warn import warn
from torch_memkit.dry_run._notes import Notes
from torch_memkit.dry_run._values import MADE_UP, has

# Smaller storages are written as they are, because a small tensor has values even if they are made up.
_SMALLEST_HOLE = 64 << 10


@contextlib.contextmanager
def with_holes(notes: Notes) -> Iterator[None]:
    saves = _Saves(notes)
    with contextlib.ExitStack() as stack:
        stack.enter_context(saving.watching_saves(saves.on_storage, saves.open_writer))
        if importlib.util.find_spec("safetensors") and importlib.util.find_spec("numpy"):
            for name in ("safetensors.torch", "safetensors.numpy", "safetensors"):
                module = importlib.import_module(name)
                stand_in = functools.partial(saves.serialize_file, module.serialize_file)
                stack.enter_context(replaced(module, "serialize_file", stand_in, lambda: True))
        yield


class _Saves(threading.local):
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._has_placeholders = False  # Among the storages of the save that this thread is pickling.

    def on_storage(self, storage: torch.UntypedStorage) -> None:
        self._has_placeholders |= _is_made_up(storage)

    @contextlib.contextmanager
    def open_writer(self, open_torchs: saving.OpenWriter, target: Any) -> Iterator[Any]:
        has_placeholders, self._has_placeholders = self._has_placeholders, False
        if has_placeholders and saving.is_path(target):
            target = self._in_scratch(target)
        elif has_placeholders and _is_real_file(target):
            raise RuntimeError(
                "a dry run cannot save placeholders, which have no values, into a file that is written for real. "
                "Open the file inside the dry run, and not for appending."
            )
        with open_torchs(target) as writer:
            # A hole needs a file that can seek past its end.
            can_seek = saving.is_path(target) or _descriptor_of(target) is not None
            yield saving.WriterWithHoles(writer, _is_blank) if has_placeholders and can_seek else writer

    def serialize_file(
        self, original: Callable[..., None], tensors: Mapping[str, Any], filename: Any, metadata: Any = None
    ) -> None:
        """The library renames its file by a system call of its own, which the overlay does not see."""
        if not all(hasattr(tensor, "data_ptr") for tensor in tensors.values()):  # Before version 0.8 they are bytes.
            is_diverted = _C.overlay_diverts(os.fsencode(filename)) or _C.is_dry_thread()
            return original(tensors, self._in_scratch(filename) if is_diverted else filename, metadata=metadata)
        is_made_up = _made_up_addresses()
        if not _C.overlay_diverts(os.fsencode(filename)) and not any(is_made_up(t.data_ptr) for t in tensors.values()):
            return original(tensors, filename, metadata=metadata)
        return _write_safetensors(self._in_scratch(filename), tensors, metadata, is_made_up)

    def _in_scratch(self, path: Any) -> str:
        scratch_path, error = _C.path_in_overlay(os.fsencode(path))
        if error:
            raise OSError(error, os.strerror(error), os.fspath(path))
        warn(f"a dry run keeps no file, so {os.fspath(path)} was not written.")
        self._notes.add("Not written", os.path.realpath(path))
        return os.fsdecode(scratch_path)


def _is_made_up(storage: torch.UntypedStorage) -> bool:
    if storage.device.type not in ("cpu", "cuda"):
        return False
    return has(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), MADE_UP)


def _is_blank(storage: torch.UntypedStorage) -> bool:
    return storage.nbytes() > _SMALLEST_HOLE and _is_made_up(storage)


def _descriptor_of(file: Any) -> int | None:
    """None unless it is a regular file."""
    with contextlib.suppress(AttributeError, OSError):
        if stat.S_ISREG(os.fstat(descriptor := file.fileno()).st_mode):
            return int(descriptor)
    return None


def _is_real_file(file: Any) -> bool:
    descriptor = _descriptor_of(file)
    if descriptor is None or os.fstat(descriptor).st_nlink == 0:
        return False
    return _C.outlasts_overlay(os.fsencode(os.readlink(f"/proc/self/fd/{descriptor}")))


def _made_up_addresses() -> Callable[[int], bool]:
    borders = sorted(border for span in _C.made_up_spans() for border in span)
    return lambda address: bisect.bisect(borders, address) % 2 == 1


def _write_safetensors(path: str, tensors: Mapping[str, Any], metadata: Any, is_made_up: Callable[[int], bool]) -> None:
    # Lengths with many factors of two come first, which keeps every tensor aligned.
    ordered = sorted(tensors.items(), key=lambda item: -(item[1].data_len & -item[1].data_len))
    header: dict[str, Any] = {} if metadata is None else {"__metadata__": metadata}
    end = 0
    for name, tensor in ordered:
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [end, end + tensor.data_len]}
        end += tensor.data_len
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            if tensor.data_len > _SMALLEST_HOLE and is_made_up(tensor.data_ptr):
                file.seek(tensor.data_len, os.SEEK_CUR)
            elif tensor.data_len:
                file.write((ctypes.c_char * tensor.data_len).from_address(tensor.data_ptr))
        file.truncate()
