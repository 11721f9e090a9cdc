"""Getting a batch from a worker to the consumer: tensors through the shared arena, everything else by pickle."""

import io
import pickle
from collections.abc import Callable, Sequence
from multiprocessing import reduction
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from torch_memkit import _nested
from torch_memkit._compat import loader as compat
from torch_memkit._native import _C

# A tensor is sent with its gaps, so that it keeps its strides. One that is mostly gaps goes torch's way.
_LARGEST_GAPS = 1 << 16


class Packed(NamedTuple):
    manifest: list[int]
    pickled: bytes


class Packer:
    """Wraps the `collate_fn` of one iterator's workers."""

    def __init__(self, collate_fn: Callable[[Any], Any], descriptor: int) -> None:
        self._collate_fn = collate_fn
        self._descriptor = descriptor
        self._writer: _C.ArenaWriter | None = None

    def __reduce__(self) -> Any:
        return _packer_in_new_process, (self._collate_fn, reduction.DupFd(self._descriptor))

    def __call__(self, samples: Any) -> Packed:
        if self._writer is None:
            worker = get_worker_info()
            assert worker is not None
            self._writer = _C.ArenaWriter(self._descriptor, worker.id)
        # Pickled here, and not on the queue's thread, where a failure would leave the consumer waiting for ever.
        pickled, tensors = _pickle_around_tensors(self._collate(samples))
        return Packed(self._writer.send(tensors), pickled)

    def _collate(self, samples: Any) -> Any:
        """Through torch's table, so that a user's function that calls `default_collate` stacks into the arena too."""
        table = compat.default_collate_fn_map
        if table.get(torch.Tensor) is not compat.collate_tensor_fn:
            return self._collate_fn(samples)
        table[torch.Tensor] = self._stack
        try:
            return self._collate_fn(samples)
        finally:
            table[torch.Tensor] = compat.collate_tensor_fn

    def _stack(self, samples: Sequence[torch.Tensor], **context: Any) -> Any:
        first = samples[0]
        if not (type(first) is torch.Tensor and first.is_cpu and _nested.is_plain(first)):
            return compat.collate_tensor_fn(samples, **context)
        assert self._writer is not None
        return torch.stack(samples, out=self._writer.empty((len(samples), *first.shape), first.dtype))  # type: ignore[arg-type]


def unpack(packed: Packed, reader: "_C.ArenaReader") -> Any:
    return _Unpickler(packed.pickled, reader.receive(packed.manifest)).load()


def _packer_in_new_process(collate_fn: Callable[[Any], Any], duplicate: Any) -> Packer:
    return Packer(collate_fn, duplicate.detach())


def _tensor_number(index: int) -> torch.Tensor:
    """Stands for a tensor in a pickle. The unpickler puts a lookup in its place."""
    raise AssertionError("a batch can only be read by unpack()")


def _pickle_around_tensors(batch: Any) -> tuple[bytes, list[torch.Tensor]]:
    file = io.BytesIO()
    pickler: Any = reduction.ForkingPickler(file, pickle.HIGHEST_PROTOCOL)
    torchs_way = pickler.dispatch_table[torch.Tensor]
    tensors: list[torch.Tensor] = []

    def reduce(tensor: torch.Tensor) -> Any:
        if not _fits_arena(tensor):
            return torchs_way(tensor)
        # An alias, so that the storage's count of owners shows whether the worker has kept the tensor itself.
        tensors.append(tensor.detach())
        return _tensor_number, (len(tensors) - 1,)

    pickler.dispatch_table[torch.Tensor] = reduce
    pickler.dump(batch)
    return file.getvalue(), tensors


def _fits_arena(tensor: torch.Tensor) -> bool:
    if not (tensor.is_cpu and _nested.is_plain(tensor)) or tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        return False
    if tensor.is_contiguous():
        return True
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return span <= 2 * tensor.numel() + _LARGEST_GAPS


class _Unpickler(pickle.Unpickler):
    """Reads only what this process's own workers wrote, as torch's queue does."""

    def __init__(self, pickled: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._tensors.__getitem__ if found is _tensor_number else found
