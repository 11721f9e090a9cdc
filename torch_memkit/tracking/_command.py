"""`torch-memkit track`: running a script as Python would, inside a `track` block."""

import _thread
import atexit
import builtins
import contextlib
import importlib.machinery
import importlib.util
import json
import os
import signal
import sys
import threading
import types
from collections.abc import Iterator, Sequence

from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_memkit._compat import hooks
from torch_memkit.dry_run import diverted
from torch_memkit.tracking import _files
from torch_memkit.tracking._track import track


class _Stop(SystemExit):
    """Passes `except Exception`, and ends a thread quietly."""


def run(
    command: Sequence[str], dry_run: bool, gpu: str | None, steps: int | None, page: str | None, data: str | None
) -> int:
    """Returns the script's exit status. What is wrong with the arguments raises before the script starts."""
    script, *arguments = command[1:] if command[0] == "--" else command
    with open(script, "rb") as file:
        source = file.read()
    page, data = (path and _writable(path, script) for path in (page, data))
    if page and importlib.util.find_spec("plotly") is None:
        raise ImportError("--page draws with plotly. Install it with: pip install 'torch-memkit[plot]'")
    process, output, limit = os.getpid(), sys.stdout, _StepLimit(steps)
    ending: BaseException | None = None
    record = None
    if dry_run:
        # The script's exit handlers and the workers of its pools run after the block, and before this handler.
        until_exit = contextlib.ExitStack()
        atexit.register(until_exit.close)
        until_exit.enter_context(diverted())
    try:
        with track(dry_run=dry_run, gpu=gpu) as record, limit.watching(), _stopping_on_sigterm():
            _execute(source, script, arguments)
    except BaseException as error:
        if record is None:
            raise
        ending = error
    status = 0 if limit.is_reached and isinstance(ending, _Stop | KeyboardInterrupt) else _report_ending(ending)
    if os.getpid() == process:  # The script may have forked.
        print(f"\n{record.summary()}", file=sys.stderr if output.closed else output, flush=True)
        if data:
            _files.write(data, json.dumps(record.to_dict()) + "\n")
        if page:
            record.save(page)
    return status


def _writable(path: str, script: str) -> str:
    """Absolute, because the script may change its folder."""
    full = os.path.abspath(path)
    if os.path.isdir(full) or not os.access(full if os.path.exists(full) else os.path.dirname(full), os.W_OK):
        raise OSError(f"cannot write {path}: it is a folder, or its folder is missing or not writable.")
    if os.path.exists(full) and os.path.samefile(full, script):
        raise ValueError(f"{path} is the script itself, and would be overwritten.")
    return full


def _execute(source: bytes, script: str, arguments: Sequence[str]) -> None:
    """Not `runpy`, which takes `__main__` away again before the script's threads and exit handlers have run."""
    path = os.path.abspath(script)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __builtins__=builtins, __loader__=loader)
    sys.argv = [script, *arguments]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    exec(compile(source, path, "exec", dont_inherit=True), vars(main))
    # An idle pool's workers end only when Python does.
    for thread in threading.enumerate():
        if not (thread.daemon or thread is threading.current_thread() or _serves_a_pool(thread)):
            thread.join()


def _serves_a_pool(thread: threading.Thread) -> bool:
    origins = type(thread).__module__, getattr(getattr(thread, "_target", None), "__module__", "")
    return any("concurrent.futures" in origin or "loky" in origin for origin in map(str, origins))


def _report_ending(ending: BaseException | None) -> int:
    """Prints what Python would, and returns the status that it would exit with."""
    if ending is None:
        return 0
    if isinstance(ending, SystemExit):
        if ending.code is None or isinstance(ending.code, int):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    frames = ending.__traceback__
    while frames is not None and frames.tb_frame.f_code is not _execute.__code__:
        frames = frames.tb_next
    frames = frames.tb_next if frames else ending.__traceback__
    sys.excepthook(type(ending), ending.with_traceback(frames), frames)
    return 128 + signal.SIGINT if isinstance(ending, KeyboardInterrupt) else 1


class _StepLimit:
    def __init__(self, most: int | None) -> None:
        self._most, self._count = most, 0

    @property
    def is_reached(self) -> bool:
        return self._most is not None and self._count >= self._most

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return hooks.looking_on({register_optimizer_step_post_hook: self._after_step} if self._most else {})

    def _after_step(self, *_: object) -> None:
        self._count += 1
        if self.is_reached:
            if threading.current_thread() is not threading.main_thread():
                _thread.interrupt_main()
            raise _Stop(0)


@contextlib.contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    """Which is how a scheduler interrupts a job."""
    process = os.getpid()

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() != process:
            signal.raise_signal(number)
        raise SystemExit(128 + number)

    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is stop:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
