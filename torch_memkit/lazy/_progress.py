"""A progress bar for long work."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from torch_memkit import _compat

QUIET_SECONDS = 1.0


@contextlib.contextmanager
def progress(count_all: Callable[[], int]) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each tensor. A bar appears on a terminal once the work proves long."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda: None
        return
    total, start, done, bar = count_all(), time.monotonic(), 0, None
    with contextlib.ExitStack() as stack:

        def advance() -> None:
            nonlocal done, bar
            done += 1
            if bar is None and time.monotonic() - start >= QUIET_SECONDS:
                bar = stack.enter_context(_compat.progress_bar(total=total, unit="tensor"))
            if bar is not None:
                bar.update(min(done, total) - bar.n)

        yield advance
