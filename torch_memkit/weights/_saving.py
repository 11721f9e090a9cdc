"""Saving and copying tensors that are in the pool, without ending their budget.

A save takes the address of every tensor before it writes the first, and plain leases on those would keep the whole
model in memory for as long as its state dict lives. So the known savers run in a scope that lends them each tensor
from where it waits, and whose leases end with the save.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch

from torch_memkit._compat import saving, serialization
from torch_memkit._native import _C


class SavingPatches:
    """While this lives, torch and safetensors save and copy as described above."""

    _shared: ClassVar["weakref.ref[SavingPatches] | None"] = None

    def __init__(self) -> None:
        saving.open_files_late()
        patches = contextlib.ExitStack()
        weakref.finalize(self, patches.close).atexit = False
        patches.enter_context(serialization.around_save(_save))
        patches.enter_context(serialization.around_reducing(_reduce))
        patches.enter_context(serialization.around_storage_write(_write_storage))
        patches.enter_context(serialization.around_storage_copy(_copy_storage))
        patches.enter_context(serialization.around_deep_copies(_deep_copy))
        patches.enter_context(serialization.around_safetensors_addresses(_take_addresses))

    @classmethod
    def shared(cls) -> "SavingPatches":
        patches = (cls._shared and cls._shared()) or cls()
        cls._shared = weakref.ref(patches)
        return patches


def save_within_budget(_: torch.nn.Module, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for a module's own method of saving."""
    return _save(method, *args, **kwargs)


@contextlib.contextmanager
def _saving() -> Iterator[None]:
    scope = _C.SavingScope()
    try:
        yield
    finally:
        scope.end()


def _save(save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _saving():
        return save(*args, **kwargs)


def _reduce(original: Callable[..., Any], tensor: torch.Tensor, protocol: int) -> Any:
    """Through an alias, so that the lease lasts as long as the storage object and not as long as the tensor."""
    if type(tensor) is torch.Tensor and _C.is_offloaded(tensor) and not tensor.requires_grad:
        tensor = tensor.detach()
    return original(tensor, protocol)


def _write_storage(original: Callable[..., Any], storage: torch.UntypedStorage, *args: Any) -> Any:
    """From a copy on the host, since a GPU's storage has only a stand-in for its address during a save."""
    return original(storage if _C.bytes_in_pool(storage) is None else storage.cpu(), *args)


def _copy_storage(original: Callable[..., Any], target: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    """With an operator, for the same reason."""
    whole = _C.bytes_in_pool(source) if isinstance(source, torch.UntypedStorage) else None
    if whole is None or whole.is_cpu or whole.nbytes != target.nbytes():
        return original(target, source, *args, **kwargs)
    torch.empty(0, dtype=torch.uint8, device=target.device).set_(target).copy_(whole)
    return target


def _deep_copy(original: Callable[..., Any], tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
    """A copy is outside a model's budget, and inside that of the process."""
    if not _C.is_offloaded(tensor):
        return original(tensor, memo)
    if _C.is_in_budget_of_process(tensor):
        return serialization.deep_copy_by_operators(original, tensor, memo)
    with _saving():
        return _C.with_plain_results(functools.partial(original, tensor, memo))


def _take_addresses(original: Callable[..., Any], tensors: Any, keep_alive: list[object]) -> Any:
    """safetensors keeps that list until it has written the file, and so the scope ends then."""
    scope = _C.SavingScope()
    try:
        addresses = original(tensors, keep_alive)
    except BaseException:
        scope.end()
        raise
    scope.stop_collecting()
    keep_alive.append(scope)
    return addresses
