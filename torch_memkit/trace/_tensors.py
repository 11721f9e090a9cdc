"""The live storages of a replay, and views of them."""

from typing import Any

import torch

from torch_memkit.trace import _fill
from torch_memkit.trace._devices import Devices
from torch_memkit.trace._plan import Plan
from torch_memkit.trace._values import Storage, View


class Tensors:
    def __init__(self, plan: Plan, devices: Devices) -> None:
        self._ranges, self._devices = plan.ranges, devices
        # Any tensor on a storage stands for it, since `as_strided` counts from the storage's start.
        self.live: dict[Storage, torch.Tensor] = {}

    def allocate(self, storage: Storage) -> None:
        if not storage.size:  # A sparse tensor cannot be made up.
            return
        dtype = max(storage.dtypes, key=lambda dtype: dtype.itemsize)
        count = -(-storage.size // dtype.itemsize)
        self.live[storage] = torch.empty(count, dtype=dtype, device=self._devices.place(storage.device))
        self.fill(storage)

    def fill(self, storage: Storage) -> None:
        tensor = self.live[storage]
        flat = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
        _fill.fill(flat, storage, self._ranges.get(storage))

    def adopt(self, storage: Storage, tensor: Any, numel: int = 0) -> None:
        """Take an operator's own result as the storage, unless the recorded views would not lie in it."""
        if not isinstance(tensor, torch.Tensor):
            return
        if tensor.layout == torch.strided:
            suits = tensor.dtype in storage.dtypes and tensor.device == self._devices.place(storage.device)
            # A result whose size depends on values can be shorter than it was, in a storage that is long enough.
            if not (suits and numel <= tensor.numel() and 0 < storage.size <= tensor.untyped_storage().nbytes()):
                return
        elif storage.size:
            return
        self.live[storage] = tensor.detach() if tensor.requires_grad else tensor

    def build(self, value: Any) -> Any:
        """A new tensor for each use, so that an operator that changes its shape or strides changes no other's."""
        if not isinstance(value, View):
            return [self.build(item) for item in value] if isinstance(value, list) else value
        if value.storage is None:
            return torch.empty(value.shape, dtype=value.dtype, device=self._devices.place(value.address[1]))
        base = self.live.get(value.storage)
        if base is None:
            raise ValueError("it reads a sparse or vmapped tensor that no replayed call made")
        if not value.storage.size:
            return base
        if base.dtype != value.dtype:
            base = torch.empty(0, dtype=value.dtype, device=base.device).set_(base.untyped_storage())
        return base.as_strided(value.shape, value.strides, value.offset)
