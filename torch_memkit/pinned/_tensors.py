"""Pinned tensors: born so, copied, or locked where they lie."""

from typing import Any, TypeVar

import torch

from torch_memkit import _compat, _native, _nested, _supported
from torch_memkit._device import accelerator
from torch_memkit._native import _C
from torch_memkit.pinned import _role

T = TypeVar("T")


def empty(*size: Any, pin_memory: bool = False, **options: Any) -> torch.Tensor:
    """`torch.empty`, from the pinned pool if `pin_memory` is set."""
    if not (pin_memory and _role.pool_serves()):
        return torch.empty(*size, pin_memory=pin_memory and _role.can_pin(), **options)
    quick = _C.empty_pinned(size, options)
    return _C.call_in_role(torch.empty, size, {**options, "pin_memory": True}) if quick is None else quick


def pin(obj: T) -> T:
    """A page-locked copy of the tensors in `obj`, with the same strides. Gradients flow through it.

    What is pinned already is returned as it is. A module is changed in place, as by `Module.to`.
    """
    for tensor in _nested.dense_tensors(obj):
        _require_host(tensor, "pin")
    return _nested.map_tensors(pin_tensor, obj, other=_pin_itself)


def pin_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """`pin` for one CPU tensor."""
    if _role.can_pin() and all(part.is_pinned() for part in _nested.dense_tensors(tensor)):
        return tensor
    if tensor.requires_grad and torch.is_grad_enabled():
        pinned: torch.Tensor = _Pin.apply(tensor)
        return pinned
    return _copy(tensor)


def pin_(obj: T) -> T:
    """Lock the memory of the tensors in `obj` where it lies. A dropped tensor unlocks itself. Returns `obj`."""
    tensors = list(_nested.dense_tensors(obj))
    for tensor in tensors:
        _require_host(tensor, "pin_")
    if not _role.can_pin():
        return obj
    _supported.require("pinning")
    _C.unlock_dropped()  # Or else a dropped alias of this memory would make it look pinned.
    locked: list[torch.Tensor] = []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if storage.nbytes() == 0 or tensor.is_pinned():
            continue
        if not _C.lock_in_place(tensor, storage.is_shared()):
            unpin_(locked)
            raise RuntimeError(
                f"the driver refused to lock {storage.nbytes()} bytes in place. They may be read-only, overlap "
                "memory that is locked already, or exceed what can be locked. memkit.pin() makes a copy instead."
            )
        locked.append(tensor)
    return obj


def unpin_(obj: T) -> T:
    """Undo `pin_`, which waits for the device. Tensors that were not locked in place stay as they are."""
    if accelerator() is not None and _native.is_loaded():
        for tensor in _nested.dense_tensors(obj):
            if tensor.is_cpu and not _C.is_lazy(tensor):
                _C.unlock_in_place(tensor)
    return obj


class _Pin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        # Autograd forbids writing to a view that a Function returns.
        return _copy(tensor).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]


def _require_host(tensor: torch.Tensor, function: str) -> None:
    if not tensor.is_cpu:
        raise RuntimeError(
            f"memkit.{function}() cannot pin a tensor on {tensor.device}: only CPU memory can be pinned."
        )


def _pin_itself(item: Any) -> Any:
    """An object with its own `pin_memory()` is trusted with it, as torch's DataLoader does."""
    if isinstance(item, type) or not hasattr(item, "pin_memory") or not callable(item.pin_memory):
        return NotImplemented
    return _role.call_in_role(item.pin_memory, (), {}) if _role.can_pin() else item


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    if (inner := _compat.inner_tensors(tensor)) is not None:
        return _compat.rewrap(tensor, {name: pin_tensor(part) for name, part in inner.items()})
    plain = _nested.is_plain(tensor)
    # Torch refuses to copy into a broadcast dimension, so one slice of it is copied.
    if plain and any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        one_slice = tuple(slice(None if stride else 1) for stride in tensor.stride())
        return _copy(tensor[one_slice]).as_strided(tensor.shape, tensor.stride())
    if _role.can_pin():
        pinned: torch.Tensor = _role.call_in_role(tensor.pin_memory, (), {})
        return pinned
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor) if plain else tensor.clone()
