"""One copy of a dataset for all of a loader's workers.

Reading a Python object writes its reference count, so a forked worker ends up with its own copy of each page that it
reads, and a spawned one starts with a copy. Here the items are pickled into one block of memory, which nothing writes
again, and each read makes a new object that dies with its batch.
"""

import array
import copyreg
import ctypes
import fcntl
import io
import mmap
import operator
import os
import pickle
import weakref
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing import reduction
from typing import Any, BinaryIO, SupportsIndex, TypeVar, overload

import torch

T = TypeVar("T")

# Linux's own numbers. A Python that was built for an old C library, as conda's is, has no names for them.
_CLOSE_ON_EXEC_AND_ALLOW_SEALS = 0b11
_ADD_SEALS, _SEALS_AGAINST_ANY_CHANGE = 1033, 0b1111
_OFFSET_BYTES = 8


def share(sequence: Iterable[T]) -> "SharedSequence[T]":
    """A read-only sequence with equal items, held in one block of memory that a DataLoader's workers share.

    It takes any iterable, and reads it once. Each item must be picklable, and each read returns a new copy of it.
    """
    if isinstance(sequence, SharedSequence):
        return sequence
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"torch-memkit share", _CLOSE_ON_EXEC_AND_ALLOW_SEALS)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"cannot make shared memory: {os.strerror(ctypes.get_errno())}")
    with open(descriptor, "wb", buffering=1 << 20) as block:
        # Until it is sealed, this keeps other programs from opening it through /proc.
        os.fchmod(descriptor, 0)
        length = _write_items(sequence, block)
        block.flush()
        fcntl.fcntl(descriptor, _ADD_SEALS, _SEALS_AGAINST_ANY_CHANGE)
        return SharedSequence(os.dup(descriptor), length)


class SharedSequence(Sequence[T]):
    """What `share` returns. Its block holds the pickled items, then the offset of each and that of their end."""

    def __init__(self, descriptor: int, length: int) -> None:
        self._descriptor, self._length = descriptor, length
        weakref.finalize(self, os.close, descriptor).atexit = False
        # Before Linux 6.7 a sealed file can only be mapped privately. Pages that are never written are shared anyway.
        self._block = mmap.mmap(descriptor, 0, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
        self._offsets = memoryview(self._block)[-(length + 1) * _OFFSET_BYTES :].cast("Q")

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self._item(each) for each in range(self._length)[index]]
        place = operator.index(index)
        if not -self._length <= place < self._length:
            raise IndexError(f"index {place} is out of range for a shared sequence of {self._length} items")
        return self._item(place % self._length)

    def __iter__(self) -> Iterator[T]:
        return map(self._item, range(self._length))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SharedSequence | list):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __repr__(self) -> str:
        return f"<shared sequence of {self._length} items in {len(self._block)} bytes>"

    def __copy__(self) -> "SharedSequence[T]":
        return self

    def __deepcopy__(self, memo: object) -> "SharedSequence[T]":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle may outlive the block, so it gets a plain list. `multiprocessing` calls `_send` instead."""
        return list, (), None, iter(self)

    def _item(self, place: int) -> T:
        item: T = pickle.loads(self._block[self._offsets[place] : self._offsets[place + 1]])
        return item


def _send(shared: SharedSequence[Any]) -> tuple[Any, ...]:
    return _receive, (reduction.DupFd(shared._descriptor), len(shared))  # noqa: SLF001


def _receive(handle: Any, length: int) -> SharedSequence[Any]:
    descriptor = handle.detach()
    os.set_inheritable(descriptor, False)
    return SharedSequence(descriptor, length)


reduction.ForkingPickler.register(SharedSequence, _send)


def _write_items(items: Iterable[object], block: BinaryIO) -> int:
    """Returns how many there were."""
    offsets, buffer = array.array("Q", [0]), io.BytesIO()
    pickler = pickle.Pickler(buffer, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor}
    for index, item in enumerate(items):
        buffer.seek(0)
        buffer.truncate()
        pickler.clear_memo()
        try:
            pickler.dump(item)
            pickled = buffer.getvalue()
            # Some objects fail only when they are loaded, which would otherwise be in a worker, hours later.
            pickle.loads(pickled)
        except MemoryError:
            raise
        except Exception as error:
            raise TypeError(f"cannot share item {index}, which does not survive pickling: {error}") from error
        offsets.append(offsets[-1] + block.write(pickled))
    block.write(bytes(-offsets[-1] % _OFFSET_BYTES))
    block.write(offsets)
    return len(offsets) - 1


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """Torch's own way is slow to load, and would store the whole of a matrix with each of its rows."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not (is_dense and tensor.is_cpu) or tensor.requires_grad or vars(tensor):
        return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    own = tensor.clone()
    if own.numel() == 0:
        return own.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    elements = bytearray(own.as_strided([own.numel()], [1]).view(torch.uint8).numpy())
    return _rebuild_tensor, (elements, own.dtype, tuple(own.shape), own.stride())


def _rebuild_tensor(
    elements: bytearray, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    # The copy has the alignment of any other tensor, by which the CPU's kernels round.
    return torch.frombuffer(elements, dtype=dtype).as_strided(shape, strides).clone()
