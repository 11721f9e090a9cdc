"""Sending what a dry run writes to a scratch folder, which is deleted afterwards.

`csrc/core/overlay` does that for every library in the process. This module says what is written for real all the same:
caches, the temporary files that other processes must be able to see, and the work of threads from before the run.
"""

import contextlib
import functools
import getpass
import importlib.machinery
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_memkit._compat import threads
from torch_memkit._compat.patches import assigned
from torch_memkit._native import _C, build
from torch_memkit.dry_run._notes import Notes

# Caches of downloads and builds, by the variable that moves each: its default place, and the parts that count.
# Anything else below ~/.cache may hold results. So may the rest of Hugging Face's folder, where `datasets.map` saves.
_WHOLE = ("",)
_CACHES = {
    "HF_HOME": ("{cache}/huggingface", ("hub", "xet", "assets", "modules", "datasets/downloads")),
    "HF_DATASETS_CACHE": (None, ("downloads",)),
    **dict.fromkeys(("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_XET_CACHE", "HF_MODULES_CACHE"), (None, _WHOLE)),
    "TORCH_HOME": ("{cache}/torch", ("hub", "kernels")),
    "TORCH_EXTENSIONS_DIR": ("{cache}/torch_extensions", _WHOLE),
    "TORCHINDUCTOR_CACHE_DIR": ("{temporary}/torchinductor_{user}", _WHOLE),
    "TRITON_CACHE_DIR": ("~/.triton", _WHOLE),
    "CUDA_CACHE_PATH": ("~/.nv", _WHOLE),
    "NUMBA_CACHE_DIR": (None, _WHOLE),
    "MPLCONFIGDIR": ("{cache}/matplotlib", _WHOLE),
    "PYTHONPYCACHEPREFIX": (None, _WHOLE),
    build.CACHE_VARIABLE: ("{cache}/torch-memkit", _WHOLE),
}

_is_diverted = False


@contextlib.contextmanager
def diverted() -> Iterator[None]:
    """Inside another such block, this does nothing."""
    global _is_diverted
    if _is_diverted:
        yield
        return
    _add_audit_hook()
    with contextlib.ExitStack() as stack:
        scratch = os.path.realpath(tempfile.mkdtemp(prefix="torch-memkit-dry-run-"))
        stack.callback(_end, scratch, os.getpid(), os.open(".", os.O_PATH))
        _is_diverted = True
        _C.begin_overlay(os.fsencode(scratch), threads.others_at_work())
        for variable in _CACHES:
            _keep_cache(variable, os.environ.get(variable))
        stack.enter_context(_covering_new_extensions())
        yield


@contextlib.contextmanager
def for_real() -> Iterator[None]:
    """Meanwhile this thread reads and writes the real files."""
    before = _is_diverted and _C.exchange_overlay_bypass(True)
    try:
        yield
    finally:
        if _is_diverted:
            _C.exchange_overlay_bypass(before)


def note_changes(notes: Notes) -> None:
    for text, deleted in (("Not written", False), ("Not deleted", True)):
        for path in _C.overlay_changes(deleted):
            notes.add(text, os.fsdecode(path))


def _end(scratch: str, process: int, first_folder: int) -> None:
    global _is_diverted
    _C.end_overlay()
    _is_diverted = False
    with contextlib.suppress(FileNotFoundError):
        if Path.cwd().is_relative_to(scratch):  # The script has gone into a folder that it only believed to make.
            os.chdir(first_folder)
    os.close(first_folder)
    if os.getpid() == process:
        for folder, subfolders, _ in os.walk(scratch):
            for path in (Path(folder, name) for name in subfolders):
                if not path.is_symlink():
                    path.chmod(0o700)  # The script may have taken away the right to delete in it.
        shutil.rmtree(scratch, ignore_errors=True)


def _keep_cache(variable: str, value: str | None) -> None:
    default, parts = _CACHES[variable]
    if not value and default is not None:
        cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        value = default.format(cache=cache, temporary=tempfile.gettempdir(), user=_user())
    for folder in (Path(os.path.realpath(os.path.expanduser(os.path.join(value, part)))) for part in parts if value):
        # A variable may name a whole workspace, where the user's own files lie too.
        if not Path(os.path.realpath(".")).is_relative_to(folder):
            _C.write_for_real(os.fsencode(folder), is_temporary=False)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under a number that has no name.
        return f"uid_{os.getuid()}"


@functools.cache
def _add_audit_hook() -> None:
    sys.addaudithook(_on_audit_event)  # Python cannot take it off again, so it idles between runs.


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _is_diverted:
        return
    if event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
        path = os.path.realpath(os.fsdecode(arguments[0]))
        if os.path.dirname(path) == os.path.realpath(tempfile.gettempdir()) and not os.path.lexists(path):
            _C.write_for_real(os.fsencode(path), is_temporary=True)
    elif event == "os.putenv" and (variable := os.fsdecode(arguments[0])) in _CACHES:
        _keep_cache(variable, os.fsdecode(arguments[1]))
    elif event == "ctypes.dlsym":
        _C.cover_new_libraries()


def _covering_new_extensions() -> contextlib.AbstractContextManager[None]:
    loader = importlib.machinery.ExtensionFileLoader
    create_module = loader.create_module

    def create_and_cover(*args: Any) -> Any:
        module = create_module(*args)
        _C.cover_new_libraries()
        return module

    return assigned(loader, "create_module", create_and_cover)
