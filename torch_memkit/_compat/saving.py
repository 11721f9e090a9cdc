"""Getting between `torch.save` and its file."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_memkit._compat.patches import assigned
from torch_memkit._native import _C

# Opens torch's writer of records, as a context, on a path or on a file.
OpenWriter = Callable[[Any], contextlib.AbstractContextManager[Any]]

_stand_ins: list[Callable[[OpenWriter, Any], contextlib.AbstractContextManager[Any]]] = []


class _LateWriter(contextlib.ExitStack):
    def __init__(self, open_writer: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        super().__init__()
        self._open_writer, self._writer = open_writer, None

    def __getattr__(self, name: str) -> Any:
        self._writer = self._writer or self.enter_context(self._open_writer())
        return getattr(self._writer, name)


@functools.cache
def open_files_late() -> None:
    """From now on, `torch.save` opens its file only once it has pickled everything, which gives each tensor its bytes.

    So a tensor that cannot have them raises while the old file is still whole.
    """
    torchs = torch.serialization._open_zipfile_writer

    def open_now(target: Any) -> Any:
        if is_path(target):
            _C.prepare_for_write(os.fsencode(target), True)
        return torchs(target)

    def open_late(target: Any) -> _LateWriter:
        return _LateWriter(lambda: _stand_ins[-1](open_now, target) if _stand_ins else open_now(target))

    torch.serialization._open_zipfile_writer = open_late  # type: ignore[assignment]


@contextlib.contextmanager
def watching_saves(
    on_storage: Callable[[torch.UntypedStorage], None],
    open_writer: Callable[[OpenWriter, Any], contextlib.AbstractContextManager[Any]],
) -> Iterator[None]:
    """`on_storage` hears of each storage as it is pickled. Then `open_writer` gets torch's own, and the target."""
    original = torch.serialization.location_tag

    def tag(storage: Any) -> Any:
        on_storage(storage.untyped())
        return original(storage)

    open_files_late()
    _stand_ins.append(open_writer)
    try:
        with assigned(torch.serialization, "location_tag", tag):
            yield
    finally:
        _stand_ins.remove(open_writer)


class WriterWithHoles:
    """Leaves a hole in the file for each storage that `is_blank`. It takes no room, and reads as zeros."""

    def __init__(self, writer: Any, is_blank: Callable[[torch.UntypedStorage], bool]) -> None:
        self._writer, self._is_blank = writer, is_blank

    def write_record(self, name: str, data: Any, size: int) -> None:
        if isinstance(data, torch.UntypedStorage) and self._is_blank(data):
            self._writer.write_record_metadata(name, size)
        else:
            self._writer.write_record(name, data, size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer, name)


def is_path(target: object) -> bool:
    return isinstance(target, str | os.PathLike)
