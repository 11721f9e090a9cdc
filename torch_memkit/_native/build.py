"""Compile csrc/ for the installed torch, once, into a cache that any number of processes share.

An extension built for one torch loads into the next and then crashes, so a wheel carries the sources, and a build
for each torch that it was made for.
`torch.utils.cpp_extension.load` is not used: it can hang on a stale lock, needs ninja even when warm, and
leaves the torch version out of its key.
"""

import contextlib
import hashlib
import importlib.machinery
import os
import re
import shlex
import shutil
import struct
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from torch_memkit import _host

CACHE_VARIABLE = "TORCH_MEMKIT_CACHE"

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the sources inside the package; a checkout has them beside it.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

# NDEBUG must match torch's own build: some of its inline functions and classes differ without it.
_FLAGS = (
    "-std=c++20",
    "-O2",
    "-Wall",
    "-Wextra",
    "-DNDEBUG",
    "-fPIC",
    "-pthread",
    "-fvisibility=hidden",
    f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
)
_LIBRARIES = ("-lc10", "-ltorch_cpu", "-ltorch_python", "-ldl")
_BYTES_OF_A_COMPILER = 1 << 30


class BuildError(RuntimeError):
    """The C++ extension is not in the cache and cannot be compiled."""


class Torch(NamedTuple):
    folder: Path
    version: str
    commit: str

    @staticmethod
    def installed() -> "Torch":
        return Torch(Path(torch.__file__).parent, str(torch.__version__), torch.version.git_version)

    @property
    def release(self) -> str:
        """The version without the name of the build, such as "+cpu"."""
        return self.version.partition("+")[0]


def library_path(sources: Path = SOURCES, torch: Torch | None = None) -> Path:
    """Where the cache keeps the extension for these sources, this Python and this torch."""
    torch = torch or Torch.installed()
    return _cache_folder() / _library_name(sources, torch)


def carried_path(sources: Path = SOURCES, torch: Torch | None = None) -> Path | None:
    """Where a wheel would have the extension. None for a torch that PyTorch itself has not built for the CPU or CUDA.

    Those builds of one release have the same headers in all that the extension uses, so one extension serves them all.
    """
    torch = torch or Torch.installed()
    if not re.fullmatch(r"[\d.]+\+(cpu|cu\d+)", torch.version):
        return None
    return sources.parent / "builds" / _library_name(sources, torch._replace(version=torch.release))


def compile_flags(sources: Path = SOURCES, torch: Torch | None = None) -> list[str]:
    """All that the compiler needs for one source file."""
    headers = (torch or Torch.installed()).folder / "include"
    return [*_FLAGS, f"-I{sources}", "-isystem", str(headers), "-isystem", str(_python_headers())]


def units(sources: Path = SOURCES) -> dict[Path, str]:
    """Parsing torch's headers is most of the time, so the files of a folder are compiled as one: from this text."""
    return {
        folder: "".join(f'#include "{file.relative_to(sources).as_posix()}"\n' for file in sorted(folder.glob("*.cpp")))
        for folder in sorted({file.parent for file in sources.rglob("*.cpp")})
    }


def compiler() -> list[str]:
    """The command that compiles C++ here."""
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not command or shutil.which(command[0]) is None:
        raise BuildError(
            f"no C++ compiler: {shlex.join(command)!r} was not found. Install g++ 11 or newer, or set CXX."
        )
    return command


def check_toolchain() -> None:
    """Raise unless this machine has what a build needs."""
    if sys.platform != "linux":
        raise BuildError(f"the extension supports Linux only, and this is {sys.platform}.")
    compiler()
    if not (_python_headers() / "Python.h").exists():
        raise BuildError(f"Python.h is not in {_python_headers()}. Install Python's headers (python3-dev).")


def build(sources: Path = SOURCES, torch: Torch | None = None) -> Path:
    """Return the carried or the cached extension, compiling it if need be. A hit takes no lock and writes nothing."""
    torch = torch or Torch.installed()
    if (carried := carried_path(sources, torch)) and _is_whole(carried):
        return carried
    library = library_path(sources, torch)
    if _is_whole(library):
        return library
    check_toolchain()
    from filelock import FileLock

    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        # The kernel drops this lock when its holder dies, so a killed build blocks nobody.
        with FileLock(library.with_suffix(".lock")):
            if not _is_whole(library):
                _build_locked(sources, torch, library)
    except OSError as error:
        raise BuildError(f"cannot build in {library.parent}: {error}. Set {CACHE_VARIABLE} to move it.") from error
    return library


def _is_whole(path: Path) -> bool:
    """Loading a library that a full disk or a copy has cut short is a bus error. ELF files end with a table."""
    try:
        with path.open("rb") as file:
            table, entry_size, entries = struct.unpack("=40xQ10xHH", file.read(62))
            return bool(table + entry_size * entries <= os.fstat(file.fileno()).st_size)
    except (OSError, struct.error):
        return False


def _library_name(sources: Path, torch: Torch) -> str:
    files = [path for path in sources.rglob("*") if path.suffix in (".cpp", ".h")]
    return f"torch-{torch.version}-{_digest(sources, torch, files)}.so"


def _digest(sources: Path, torch: Torch, files: Iterable[Path]) -> str:
    """Of the files, this Python and this torch. An image may run elsewhere, so no compiler or absolute path counts."""
    # The suffix names Python's ABI and the platform. `sysconfig` would too, but its first use is not thread-safe.
    facts = (_FLAGS, _LIBRARIES, importlib.machinery.EXTENSION_SUFFIXES[0])
    key = hashlib.sha256(repr((facts, torch.version, torch.commit)).encode())
    for file in sorted(files):
        key.update(file.relative_to(sources).as_posix().encode() + b"\0" + file.read_bytes())
    return key.hexdigest()[:16]


def _with_headers(sources: Path, files: Iterable[Path]) -> set[Path]:
    """The files, and all that they include from `sources`."""
    found: set[Path] = set()
    unread = list(files)
    while unread:
        file = unread.pop()
        if file not in found and file.exists():
            found.add(file)
            unread += [sources / name for name in re.findall(r'^#include "(.+)"', file.read_text("utf-8"), re.M)]
    return found


def _cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.abspath(os.path.expanduser(os.environ.get(CACHE_VARIABLE) or f"{home}/torch-memkit")))


def _python_headers() -> Path:
    return Path(sysconfig.get_path("include"))


def _build_locked(sources: Path, torch: Torch, library: Path) -> None:
    print(f"torch-memkit: compiling for torch {torch.version}, once, into {library.parent}", file=sys.stderr)
    prefix = f"{library.stem}.build-"
    for abandoned in library.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=library.parent) as scratch:
        _compile(sources, torch, Path(scratch)).replace(library)


def _compile(sources: Path, torch: Torch, scratch: Path) -> Path:
    kept = _cache_folder() / "objects" / f"torch-{torch.version}-{_digest(sources, torch, [])}"
    kept.mkdir(parents=True, exist_ok=True)

    def compile_folder(folder: Path, text: str) -> Path:
        name, files = "-".join(("unit", *folder.relative_to(sources).parts)), sorted(folder.glob("*.cpp"))
        digest = _digest(sources, torch, _with_headers(sources, files))
        fresh, cached = scratch / f"{name}.o", kept / f"{name}.{digest}.o"
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(cached, fresh)
        if not _is_whole(fresh):
            unit = fresh.with_suffix(".cpp")
            unit.write_text(text)
            _run([*compile_flags(sources, torch), "-c", unit.name], scratch, torch)
            for outdated in kept.glob(f"{name}.*.o"):
                outdated.unlink(missing_ok=True)
            shutil.copyfile(fresh, fresh.with_suffix(".kept")).replace(cached)
        return fresh

    with ThreadPoolExecutor(_compilers_at_once()) as pool:
        objects = list(pool.map(lambda unit: compile_folder(*unit), units(sources).items()))
    # No rpath: torch has loaded its libraries by the time this one is, wherever it is installed.
    libraries = f"-L{torch.folder / 'lib'}", *_LIBRARIES
    _run(["-shared", "-pthread", *map(str, objects), *libraries, "-o", "library.so"], scratch, torch)
    return scratch / "library.so"


def _compilers_at_once() -> int:
    """As many as there are cores and memory for. MAX_JOBS, which torch's own builds obey too, can lower that."""
    count = min(_host.usable_cores(), _host.free_memory() // _BYTES_OF_A_COMPILER)
    if most := os.environ.get("MAX_JOBS", "").strip():
        if not most.isdecimal():
            raise BuildError(f"MAX_JOBS must be a number of compilers, such as 2, and it is {most!r}.")
        count = min(count, int(most))
    return max(count, 1)


def _run(arguments: list[str], folder: Path, torch: Torch) -> None:
    command = compiler()
    result = subprocess.run([*command, *arguments], cwd=folder, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        failure = f"{shlex.join(command)} failed with status {result.returncode} for torch {torch.version}"
        raise BuildError(f"{failure}:\n{result.stderr[-4000:]}")
