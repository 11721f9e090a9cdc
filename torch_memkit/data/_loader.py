"""A drop-in DataLoader whose workers write each batch once, into shared memory that is locked where it lies."""

import contextlib
from typing import Any, TypeVar

import torch
from torch.utils.data import default_collate

from torch_memkit import _native, _supported
from torch_memkit._compat import loader as compat
from torch_memkit._device import Device, accelerator, accelerator_device
from torch_memkit._native import _C
from torch_memkit.data._collate import collate, collate_unpinned
from torch_memkit.data._packing import Packed, Packer, unpack
from torch_memkit.data._prefetch import DeviceIterator
from torch_memkit.pinned import _role

T = TypeVar("T")


class DataLoader(compat.DataLoaderBase[T]):
    """Takes every argument of `torch.utils.data.DataLoader`, and yields the same batches.

    With `device`, the batches arrive there: pinned, and copied ahead on the h2d stream.
    """

    def __init__(self, *args: Any, device: Device | None = None, **kwargs: Any) -> None:
        _supported.require("DataLoader", extension=False)
        self.device = None if device is None else torch.device(device)
        super().__init__(*args, **kwargs)

    def __iter__(self) -> Any:
        batches = super().__iter__()
        return batches if self.device is None else DeviceIterator(self, batches, self.device)

    def _make_iterator(self) -> Any:
        wanted = self.pin_memory or (self.device is not None and accelerator_device(self.device) is not None)
        pinned = wanted and _role.pool_serves()
        is_default = self.collate_fn is default_collate
        collate_fn = collate_unpinned if is_default else self.collate_fn
        if self.num_workers == 0 and pinned and is_default:
            return self._plain_iterator(collate_fn=collate, pin_memory=False)
        # Torch's pin thread takes over where the pool cannot serve but torch can.
        torch_pins = wanted and not pinned and accelerator() is not None
        reader = None
        if self.num_workers > 0 and not torch_pins and _native.is_available():
            # The arena is a sparse file of 2^48 bytes for each worker, which `ulimit -f` or a sandbox may refuse.
            with contextlib.suppress(RuntimeError):
                reader = _C.ArenaReader(self.num_workers, pinned)
        if reader is None:
            return self._plain_iterator(collate_fn=collate_fn, pin_memory=wanted and accelerator() is not None)
        self.check_worker_number_rationality()
        settings = compat.with_settings(self, collate_fn=Packer(collate_fn, reader.descriptor), pin_memory=False)
        return _ArenaIterator(settings, reader, pinned)


class _ArenaIterator(compat.WorkerIterator):
    def __init__(self, loader: torch.utils.data.DataLoader[Any], reader: "_C.ArenaReader", pinned: bool) -> None:
        self._reader: _C.ArenaReader | None = reader
        self._pinned = pinned
        super().__init__(loader)

    def _received(self, message: Any) -> Any:
        if not isinstance(message, Packed):
            return message
        assert self._reader is not None
        batch = unpack(message, self._reader)
        # What came through the arena is pinned already. This is for the rest, and for objects that pin themselves.
        return _role.call_in_role(compat.pin_batch, (batch,), {}) if self._pinned else batch

    def _stopped(self) -> None:
        self._reader = None
