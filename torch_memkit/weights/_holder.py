"""Handing the tensors of one module to an account of the pool, as state."""

import collections
import itertools
import weakref
from collections.abc import Hashable, Sequence

import torch
from torch import nn

from torch_memkit import _nested
from torch_memkit._changes import to_the_end
from torch_memkit._native import _C
from torch_memkit.weights._mapped import bound_to_their_files, has_foreign_owner
from torch_memkit.weights._rebind import can_rebind, rebind

# One account may have the state of several modules.
_unused_keys = itertools.count()


class Holder:
    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module, self.device = weakref.ref(module), device
        self.accounts: dict[torch.device, _C.Account] = {}
        self._keys: dict[Hashable, int] = collections.defaultdict(_unused_keys.__next__)

    @property
    def account(self) -> "_C.Account":
        """That of the device which the module is on now."""
        return self.accounts[self.device]

    def has(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is state in this module's account."""
        return self.device in self.accounts and self.account.has_as_state(tensor)

    def movable(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Those whose memory nothing else can see. Offloading another would cut its alias off, and free nothing."""
        plain = [
            t for t in tensors if not nn.parameter.is_lazy(t) and _nested.is_plain(t) and t.numel() and not t.is_meta
        ]
        owners = collections.Counter(_C.storage_id(tensor) for tensor in plain if can_rebind(tensor))

        def is_movable(tensor: torch.Tensor) -> bool:
            if not can_rebind(tensor):
                return False
            if _C.is_offloaded(tensor):
                return not self.has(tensor)
            if tensor.device != self.device or (tensor.is_cpu and _C.is_lazy(tensor)):
                return True  # As `.to` makes a copy, and a lazy storage is taken over with its aliases.
            is_shared = tensor.is_cpu and (tensor.is_shared() or has_foreign_owner(tensor))
            return not is_shared and _C.count_owners(tensor) == owners[_C.storage_id(tensor)]

        return list(filter(is_movable, plain))

    def take(self, tensors: Sequence[torch.Tensor], names: Sequence[Hashable]) -> None:
        """A name stands for the same thing in each step."""
        if not tensors:
            return
        keys = [self._keys[name] for name in names]
        managed = self.account.take_state(bound_to_their_files(tensors), keys)

        def rebind_all() -> None:
            for tensor, data in zip(tensors, managed, strict=True):
                if _C.storage_id(tensor) != _C.storage_id(data) or not _C.can_be_lazy(tensor):
                    rebind(tensor, data)

        to_the_end(rebind_all)
