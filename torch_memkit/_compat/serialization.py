"""The private steps of saving, loading and copying tensors. Each context puts a function around one of them.

That function gets the original first, and then the original's arguments.
"""

import contextlib
import copy
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_memkit._compat.patches import assigned
from torch_memkit._native import _C

Around = Callable[..., Any]
Context = contextlib.AbstractContextManager[None]


def around_save(around: Around) -> Context:
    """Pickling an object and writing its storages, in `torch.save`."""
    return _wrapped(torch.serialization, "_save", around)


def around_load(around: Around) -> Context:
    """Unpickling an object and reading its storages, in `torch.load`."""
    return _wrapped(torch.serialization, "_load", around)


def around_tensor_of_storage(around: Around) -> Context:
    """Making an unpickled tensor from a typed storage, an offset, a shape and strides."""
    return _wrapped(torch._utils, "_rebuild_tensor", around)


def around_reducing(around: Around) -> Context:
    """Describing a tensor by its storage object, for a pickle."""
    return _wrapped(torch.Tensor, "_reduce_ex_internal", around)


def around_storage_write(around: Around) -> Context:
    """Writing a storage's bytes, for a pickle or a file in the legacy format."""
    return _wrapped(torch.UntypedStorage, "_write_file", around)


def around_storage_copy(around: Around) -> Context:
    return _wrapped(torch.UntypedStorage, "copy_", around)


@contextlib.contextmanager
def around_deep_copies(around: Around) -> Iterator[None]:
    with _wrapped(torch.Tensor, "__deepcopy__", around), _wrapped(torch.nn.Parameter, "__deepcopy__", around):
        yield


def deep_copy_by_operators(original: Callable[..., Any], tensor: torch.Tensor, memo: dict[Any, Any]) -> Any:
    """Torch copies a bare storage, which could never move. Copies of aliases are aliases, whichever way they took."""
    if isinstance(tensor, torch.nn.Parameter):
        return original(tensor, memo)
    torchs, ours, key = memo.setdefault("torch", {}), memo.setdefault(__name__, {}), _C.storage_id(tensor)
    whole = _C.whole_storage(tensor)
    is_ordinary = type(tensor) is torch.Tensor and tensor.is_leaf and not tensor.is_conj() and not tensor.is_neg()
    if key in torchs or not is_ordinary or whole.nbytes % tensor.itemsize:
        if key in ours:
            torchs.setdefault(key, ours[key].untyped_storage())
        return original(tensor, memo)
    if key not in ours:
        ours[key] = whole.clone()
    # `data` makes it no view, as a copy is none.
    result = ours[key].view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).data
    memo[id(tensor)] = result.requires_grad_(tensor.requires_grad)
    result.grad, result.__dict__ = copy.deepcopy(tensor.grad, memo), copy.deepcopy(tensor.__dict__, memo)
    return result


def around_safetensors_addresses(around: Around) -> Context:
    """Taking the addresses of all tensors for a save. It has them by name, and a list that keeps things alive."""
    try:
        return _wrapped(importlib.import_module("safetensors.torch"), "_flatten_as_ptr", around)
    except (ImportError, AttributeError):  # Older versions copy each tensor, through ordinary leases.
        return contextlib.nullcontext()


def untyped(storage: Any) -> torch.UntypedStorage:
    """A typed storage's own, without the warning that the public method gives."""
    result: torch.UntypedStorage = storage._untyped_storage
    return result


def _wrapped(owner: object, name: str, around: Around) -> Context:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return assigned(owner, name, wrapper)
