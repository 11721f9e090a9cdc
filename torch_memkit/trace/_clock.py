"""Where the time goes, and how far a long run has come."""

import sys
import time
from collections import defaultdict
from typing import Any

import torch

TERMINAL_SECONDS, LOG_SECONDS = 1.0, 10.0


class Clock:
    """An accelerator's work is timed by events, because waiting for each operator would change the total."""

    def __init__(self, device: torch.device) -> None:
        self._device = None if device.type == "cpu" else device
        self._spans: list[tuple[str, Any, Any]] = []

    def mark(self) -> Any:
        if self._device is None:
            return time.perf_counter()
        event = torch.Event(self._device, enable_timing=True)
        event.record()
        return event

    def charge(self, name: str, start: Any) -> None:
        self._spans.append((name, start, self.mark()))

    def now(self) -> float:
        """Once the device has finished."""
        if self._device is not None:
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()

    def take(self) -> dict[str, float]:
        """The seconds charged to each name since the last call."""
        self.now()
        seconds: dict[str, float] = defaultdict(float)
        for name, start, end in self._spans:
            seconds[name] += end - start if self._device is None else start.elapsed_time(end) / 1000
        self._spans.clear()
        return seconds


class Progress:
    """One line that is rewritten on a terminal. A replay often runs under torchrun, so a log gets a rare line too."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._shown = total, 0, False
        self._terminal = sys.stderr is not None and sys.stderr.isatty()
        self._pause = TERMINAL_SECONDS if self._terminal else LOG_SECONDS
        self._due = time.monotonic() + self._pause

    def advance(self) -> None:
        self._done += 1
        if time.monotonic() >= self._due and sys.stderr is not None:
            self._due, self._shown = time.monotonic() + self._pause, True
            line = f"replay: {self._done:,} of {self._total:,} calls ({self._done / self._total:.0%})"
            print(line, end="\r" if self._terminal else "\n", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._shown and self._terminal:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
