"""Copying batches to a device one step ahead, without the loader or the training loop noticing."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from torch_memkit import _nested
from torch_memkit._device import Device, accelerator_device, current_stream
from torch_memkit.data import _generators
from torch_memkit.streams._lifetimes import record_stream
from torch_memkit.streams._roles import role_stream
from torch_memkit.streams._transfer import can_upload, move_itself, start_upload


def prefetch(loader: Iterable[Any], device: Device) -> "Prefetcher":
    """Wrap any loader, so that its batches arrive on `device`, copied one step ahead on the h2d stream."""
    if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
        raise TypeError(f"prefetch needs something to iterate over, not {type(loader).__name__}.")
    return Prefetcher(loader, torch.device(device))


class Prefetcher:
    """What `prefetch` returns. Its length and its other attributes, such as `set_epoch`, are the loader's."""

    def __init__(self, loader: Iterable[Any], device: torch.device) -> None:
        self._loader = loader
        self._device = device
        self._rewind = _Rewind()

    def __iter__(self) -> Iterator[Any]:
        self._rewind = _Rewind()
        return DeviceIterator(self._loader, iter(self._loader), self._device, self._rewind)

    def __len__(self) -> int:
        return len(cast(Sized, self._loader))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        attribute = getattr(self._loader, name)
        if name == "load_state_dict":
            return functools.partial(self._load_state_dict, attribute)
        return self._state_dict if name == "state_dict" else attribute

    def _state_dict(self) -> Any:
        """As of the last batch that was handed out, so that resuming skips none."""
        return cast(Any, self._loader).state_dict() if self._rewind.state is None else self._rewind.state

    def _load_state_dict(self, load: Any, state: Any) -> Any:
        self._rewind = _Rewind()
        return load(state)


@dataclass
class _Rewind:
    """The loader's state from before it was read ahead, while it is ahead."""

    state: Any = None


@dataclass
class _Fetched:
    batch: Any = None
    error: Exception | None = None
    uploads: list[torch.Tensor] = field(default_factory=list)
    uploaded: torch.Event | None = None
    is_last: bool = False
    # For each global generator that fetching it drew from, the state before and the state after.
    draws: dict[str, tuple[Any, Any]] = field(default_factory=dict)


class DeviceIterator:
    def __init__(
        self, loader: Any, batches: Iterator[Any], device: torch.device, rewind: _Rewind | None = None
    ) -> None:
        self._loader = loader
        self._batches = batches
        self._rewind = rewind
        self._accelerator = accelerator_device(device)
        self._device = self._accelerator or device
        self._ahead: _Fetched | None = None
        # Reading ahead changes who draws first, so it ends once the loader or the step has drawn random numbers.
        self._has_seen_draws = False
        self._states_before_step: _generators.States | None = None
        self._pinned_sources: list[weakref.ref[torch.UntypedStorage]] = []
        self._last_upload: torch.Event | None = None

    def __iter__(self) -> "DeviceIterator":
        return self

    def __len__(self) -> int:
        return len(cast(Sized, self._batches))

    def __next__(self) -> Any:
        has_seen_a_step, drawn_by_step = self._states_before_step is not None, self._drawn_by_step()
        self._has_seen_draws |= bool(drawn_by_step - {_generators.DEVICE})
        if self._ahead is not None:
            self._draw_now(self._ahead, drawn_by_step)
        fetched, self._ahead = self._ahead or self._fetch(), None
        if self._rewind is not None:
            self._rewind.state = None
        if fetched.error is not None:
            try:
                raise fetched.error
            finally:
                del fetched  # Or else the traceback and the error would keep each other alive, and the workers too.
        if fetched.is_last:
            self._loader.end_of_dataloader = True
        elif self._accelerator is not None and not self._has_seen_draws:
            # A dataset or a sampler may well draw for some batches only, so there the first step is watched first.
            if has_seen_a_step or not isinstance(self._loader, torch.utils.data.DataLoader):
                self._read_ahead()
            self._states_before_step = _generators.states(self._accelerator)
        if fetched.uploaded is not None:
            user = current_stream(self._device)
            user.wait_event(fetched.uploaded)
            # The memory belongs to h2d, whose next upload would otherwise take it while the step still reads it.
            record_stream(fetched.uploads, user)
        return fetched.batch

    def _drawn_by_step(self) -> set[str]:
        before, self._states_before_step = self._states_before_step, None
        return set() if before is None else set(_generators.moved_since(before, self._device))

    def _draw_now(self, ahead: _Fetched, drawn_by_step: set[str]) -> None:
        """Moves the generators on as fetching the batch would have, had it been fetched only now."""
        if shared := sorted(drawn_by_step & ahead.draws.keys()):
            raise RuntimeError(
                f"the loader and the training step have both drawn from {shared[0]} global generator, while the batch "
                "was read ahead. Its numbers are not those of a plain loop. Give the loader a generator of its own."
            )
        _generators.set_states(self._device, {name: after for name, (_, after) in ahead.draws.items()})

    def _read_ahead(self) -> None:
        if self._rewind is not None:
            # Accelerate's loaders have the method even when they keep no state.
            with contextlib.suppress(AttributeError):
                self._rewind.state = copy.deepcopy(self._loader.state_dict())
        self._ahead = self._fetch()
        # The step must find the generators as they were.
        _generators.set_states(self._device, {name: before for name, (before, _) in self._ahead.draws.items()})
        # Accelerate steps the optimizer when it sees this flag, so it must go up with the last batch and no sooner.
        if self._ahead.is_last:
            self._loader.end_of_dataloader = False

    def _fetch(self) -> _Fetched:
        # A loader that still has a pinned tensor may be about to fill it again.
        if self._last_upload is not None and any(source() is not None for source in self._pinned_sources):
            self._last_upload.synchronize()
        self._pinned_sources.clear()
        before = {} if self._accelerator is None or self._has_seen_draws else _generators.states(self._accelerator)
        fetched = _Fetched()
        try:
            move = functools.partial(self._move, fetched.uploads)
            fetched.batch = _nested.map_tensors(move, next(self._batches), functools.partial(move_itself, self._device))
        except Exception as error:
            # Not through a variable: the error's traceback holds this frame, and the two would keep each other alive.
            return _Fetched(error=error, draws=self._draws_since(before))
        fetched.draws = self._draws_since(before)
        fetched.is_last = getattr(self._loader, "end_of_dataloader", False) is True
        if fetched.uploads:
            fetched.uploaded = self._last_upload = role_stream("h2d", self._device).record_event()
        return fetched

    def _draws_since(self, before: _generators.States) -> dict[str, tuple[Any, Any]]:
        moved = _generators.moved_since(before, self._device) if before else {}
        self._has_seen_draws |= bool(moved)
        return {name: (before[name], after) for name, after in moved.items()}

    def _move(self, uploads: list[torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
        if not can_upload(tensor, self._device):
            return tensor.to(self._device)
        if tensor.is_pinned() and not isinstance(self._loader, Sequence):
            self._pinned_sources.append(weakref.ref(tensor.untyped_storage()))
        uploads.append(start_upload(tensor, self._device))
        return uploads[-1]
