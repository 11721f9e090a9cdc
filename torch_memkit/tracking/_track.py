"""The `track` context and its record."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping

import torch

from torch_memkit import _supported
from torch_memkit._compat import hooks
from torch_memkit._native import _C
from torch_memkit._native.records import LedgerSample
from torch_memkit._sizes import format_size
from torch_memkit.tracking import _page, _summary
from torch_memkit.tracking._observer import Observer
from torch_memkit.tracking._report import ByKind, Report, Row, Sample, printable


@contextlib.contextmanager
def track() -> Iterator["MemoryRecord"]:
    """Record the tensor memory that the block uses, on every thread, without changing any result.

    The record can be read during the block and after it, also when it ends with an exception.
    """
    _supported.require("track")
    recording = _Recording()
    with recording.running():
        yield MemoryRecord(recording)


class MemoryRecord:
    """Describes the CUDA device with the highest peak, or the CPU if the block allocated on none."""

    def __init__(self, recording: "_Recording") -> None:
        self._recording = recording

    @property
    def peak_bytes(self) -> int:
        """The most tensor memory that was live at once, kernel workspace included, above the start of the block."""
        return next(iter(self._recording.peaks().values()))

    def summary(self) -> str:
        """A short table of what was live at the peak, by module and by kind."""
        return _summary.summary(self._recording.report())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline and the table as one web page that works offline. Needs the `plot` extra."""
        _page.save(self._recording.report(), path)

    def __repr__(self) -> str:
        device, peak = next(iter(self._recording.peaks().items()))
        return f"<MemoryRecord: a peak of {format_size(peak)} on {device}>"


class _Recording:
    def __init__(self) -> None:
        self._observer: Observer | None = None
        self._pinned = self._most_pinned = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        _watch_cuda()
        with Observer.shared(self._read_pinned) as observer:
            self._read_pinned()
            self._observer, self._names = observer, observer.owners.names
            self._tracker = _C.Tracker()
            try:
                yield
            finally:
                try:
                    self._catch_up()
                finally:
                    self._observer = None
                    self._tracker.stop()

    def peaks(self) -> dict[torch.device, int]:
        """The device that the record describes comes first."""
        peaks = sorted(self._tracker.peaks(), key=lambda item: (item[0].type == "cpu", -item[1]))
        return dict(peaks) or {torch.device("cpu"): 0}

    def report(self) -> Report:
        self._catch_up()
        (device, _), *others = self.peaks().items()
        statement = self._tracker.statement(device)
        name = functools.cache(lambda owner: printable(self._names.get(owner, "")))

        def sample(raw: LedgerSample) -> Sample:
            return Sample(raw.seconds, raw.level, name(raw.owner), raw.phase, raw.by_kind)

        def rows(by_owner: Mapping[int, ByKind]) -> list[Row]:
            return [(name(owner), sizes) for owner, sizes in by_owner.items()]

        notes = [
            f"Pinned: {format_size(self._most_pinned)} at the highest reading, {format_size(self._pinned)} at the end",
            f"Still lazy: {format_size(statement.lazy_bytes)} at the peak, {format_size(self._lazy)} at the end",
            *(f"Peak on {other}: {format_size(size)}" for other, size in others),
        ]
        if released := sum(map(sum, statement.born.values())) - statement.peak.level:
            notes.append(f"Freed by the peak, of the memory from before the block: {format_size(released)}")
        if self._misses_cuda:
            notes.append("CUDA memory was not counted, because its allocator is not torch's native one")
        timeline = [sample(raw) for raw in statement.samples]
        return Report(
            str(device),
            self._seconds,
            sample(statement.peak),
            timeline,
            rows(statement.born),
            rows(statement.older),
            notes,
        )

    def _catch_up(self) -> None:
        if (observer := self._observer) is not None:
            self._seconds, self._lazy = self._tracker.seconds(), _C.lazy_bytes()
            self._misses_cuda = torch.cuda.is_initialized() and not _C.attach_to_cuda()
            self._read_pinned()
            observer.catch_up()

    def _read_pinned(self) -> None:
        """Pinned allocators report no events, and cannot be asked from inside another allocator, as the peak is."""
        # The pool refuses during graph capture and in a forked child.
        with contextlib.suppress(RuntimeError):
            pinned = _C.pool_stats()["active_bytes.current"] + _C.locked_in_place_bytes()
            if torch.cuda.is_initialized():
                pinned += torch.cuda.host_memory_stats_as_nested_dict()["active_bytes"]["current"]
            self._pinned, self._most_pinned = pinned, max(pinned, self._most_pinned)


@functools.cache
def _watch_cuda() -> None:
    hooks.when_cuda_starts(_C.attach_to_cuda)
