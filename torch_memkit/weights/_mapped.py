"""Weights that are mapped from their file, as safetensors and `torch.load(mmap=True)` do, have a home already."""

import bisect
import contextlib
import copy
import mmap
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torch_memkit import _nested
from torch_memkit._native import _C
from torch_memkit.weights._files import watch

_PRIVATE_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) r..p ([0-9a-f]+) \S+ ([1-9]\d*) +(/.*)$", re.MULTILINE)
# In the last byte of a page's entry in /proc/self/pagemap.
_IN_MEMORY_OR_SWAP, _IS_THE_FILES = 0xC0, 0x20
_ENTRY = 8


def bound_to_their_files(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """With a lazy tensor over the same part of the file, and the same alignment, in place of each that is mapped."""
    foreign = {id(tensor) for tensor in tensors if _may_be_mapped(tensor)}
    if not foreign:
        return list(tensors)
    mappings = _private_mappings()
    files: dict[bytes, _C.StableFile] = {}
    bound: dict[int, torch.Tensor] = {}

    def bind(tensor: torch.Tensor) -> torch.Tensor:
        address, nbytes = tensor.untyped_storage().data_ptr(), _C.storage_bytes(tensor)
        index = bisect.bisect(mappings, address, key=lambda mapping: mapping[0]) - 1
        if index < 0 or address + nbytes > mappings[index][1]:
            return tensor
        begin, _, offset, inode, path = mappings[index]
        if path not in files:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                if os.fstat(file.fileno()).st_ino == inode:
                    files[path] = watch(file, Path(os.fsdecode(path)))
        if path not in files:
            return tensor
        if address not in bound:
            whole = torch.empty(nbytes // tensor.itemsize, dtype=tensor.dtype, device="meta")
            bound[address] = _C.tensor_in_file(files[path], offset + address - begin, nbytes, whole)
        if (bound[address].dtype, _C.storage_bytes(bound[address])) != (tensor.dtype, nbytes):
            return tensor
        return bound[address].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return [bind(tensor) if id(tensor) in foreign else tensor for tensor in tensors]


def load_without_touching_mappings(
    _: torch.nn.Module, method: Callable[..., Any], state_dict: Any, *args: Any, **kwargs: Any
) -> Any:
    """Stands in for `load_state_dict`. Copying from a mapping would leave all of its pages in the process."""
    is_assigning = kwargs.get("assign", args[1:2] and args[1])
    if isinstance(state_dict, dict) and not is_assigning:
        dense = _dense_values(state_dict)
        state_dict = copy.copy(state_dict)  # With the metadata that torch keeps on it.
        state_dict.update(zip(dense, bound_to_their_files(list(dense.values())), strict=True))
    return method(state_dict, *args, **kwargs)


def has_foreign_owner(tensor: torch.Tensor) -> bool:
    """Whether its memory is another object's, such as the array behind `torch.from_numpy`, which may still be used."""
    if not _C.has_foreign_memory(tensor) or _may_be_mapped(tensor):
        return False
    address = tensor.untyped_storage().data_ptr()
    return not any(begin <= address < end for begin, end, *_ in _private_mappings())


def _dense_values(state_dict: Mapping[Any, Any]) -> dict[Any, torch.Tensor]:
    tensors = {name: value for name, value in state_dict.items() if type(value) is torch.Tensor}
    return {name: tensor for name, tensor in tensors.items() if _nested.is_plain(tensor) and tensor.numel()}


def _private_mappings() -> list[tuple[int, int, int, int, bytes]]:
    """For each private mapping of a file: its first and last address, its offset, and the file's inode and path."""
    return [
        (int(begin, 16), int(end, 16), int(offset, 16), int(inode), path)
        for begin, end, offset, inode, path in _PRIVATE_MAPPING.findall(Path("/proc/self/maps").read_bytes())
    ]


def _may_be_mapped(tensor: torch.Tensor) -> bool:
    """Whether torch did not allocate its memory, and this process has written to no page of it."""
    if not tensor.is_cpu or _C.is_lazy(tensor) or tensor.untyped_storage().resizable():
        return False
    address = tensor.untyped_storage().data_ptr()
    first, last = address // mmap.PAGESIZE, (address + _C.storage_bytes(tensor) - 1) // mmap.PAGESIZE
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as table:
            entries = os.pread(table.fileno(), (last + 1 - first) * _ENTRY, first * _ENTRY)
    except OSError:
        return False  # A sandbox may not tell. The tensor is then copied, like any other.
    kinds = set(entries[_ENTRY - 1 :: _ENTRY])
    return bool(kinds) and not any(kind & _IN_MEMORY_OR_SWAP and not kind & _IS_THE_FILES for kind in kinds)
