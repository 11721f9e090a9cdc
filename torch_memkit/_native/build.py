"""Compile csrc/ for the installed torch, once, into a cache that any number of processes share.

An extension built for one torch loads into the next and then crashes, so the wheel carries sources.
`torch.utils.cpp_extension.load` is not used: it can hang on a stale lock, needs ninja even when warm, and
leaves the torch version out of its key.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

CACHE_VARIABLE = "TORCH_MEMKIT_CACHE"

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the sources inside the package; a checkout has them beside it.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

# NDEBUG must match torch's own build: some of its inline functions and classes differ without it.
_FLAGS = (
    "-std=c++20",
    "-O2",
    "-DNDEBUG",
    "-fPIC",
    "-pthread",
    "-fvisibility=hidden",
    f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
)
_LIBRARIES = ("-lc10", "-ltorch_cpu", "-ltorch_python", "-ldl")


class BuildError(RuntimeError):
    """The C++ extension is not in the cache and cannot be compiled."""


def library_path(sources: Path = SOURCES) -> Path:
    """Where the cache keeps the extension for these sources, this Python and this torch."""
    # No compiler and no absolute path in the key: an image is built on one machine and run on another.
    facts = (_FLAGS, _LIBRARIES, sysconfig.get_config_var("SOABI"), sysconfig.get_platform())
    key = hashlib.sha256(repr((facts, str(torch.__version__), torch.version.git_version)).encode())
    for file in sorted(path for path in sources.rglob("*") if path.suffix in (".cpp", ".h")):
        key.update(file.relative_to(sources).as_posix().encode() + b"\0" + file.read_bytes())
    return _cache_folder() / f"torch-{torch.__version__}-{key.hexdigest()[:16]}.so"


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


def build(sources: Path = SOURCES) -> Path:
    """Return the cached extension, compiling it if need be. A hit takes no lock and writes nothing."""
    library = library_path(sources)
    if os.path.exists(library):
        return library
    check_toolchain()
    from filelock import FileLock

    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        # The kernel drops this lock when its holder dies, so a killed build blocks nobody.
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                _build_locked(sources, library)
    except OSError as error:
        raise BuildError(f"cannot build in {library.parent}: {error}. Set {CACHE_VARIABLE} to move it.") from error
    return library


def _cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.abspath(os.path.expanduser(os.environ.get(CACHE_VARIABLE) or f"{home}/torch-memkit")))


def _python_headers() -> Path:
    return Path(sysconfig.get_path("include"))


def _build_locked(sources: Path, library: Path) -> None:
    print(f"torch-memkit: compiling for torch {torch.__version__}, once, into {library.parent}", file=sys.stderr)
    prefix = f"{library.stem}.build-"
    for abandoned in library.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=library.parent) as scratch:
        _compile(sources, Path(scratch)).replace(library)


def _compile(sources: Path, scratch: Path) -> Path:
    torch_root = Path(torch.__file__).parent
    includes = [f"-I{sources}", "-isystem", str(torch_root / "include"), "-isystem", str(_python_headers())]

    # Parsing torch's headers is most of the time, so the files of a folder are compiled as one unit.
    def compile_folder(folder: Path) -> str:
        unit = scratch / ("-".join(("unit", *folder.relative_to(sources).parts)) + ".cpp")
        files = sorted(folder.glob("*.cpp"))
        unit.write_text("".join(f'#include "{file.relative_to(sources).as_posix()}"\n' for file in files))
        _run([*_FLAGS, *includes, "-c", unit.name], scratch)
        return unit.with_suffix(".o").name

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_folder, sorted({file.parent for file in sources.rglob("*.cpp")})))
    # No rpath: torch has loaded its libraries by the time this one is, wherever it is installed.
    _run(["-shared", "-pthread", *objects, f"-L{torch_root / 'lib'}", *_LIBRARIES, "-o", "library.so"], scratch)
    return scratch / "library.so"


def _run(arguments: list[str], folder: Path) -> None:
    command = compiler()
    result = subprocess.run([*command, *arguments], cwd=folder, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        raise BuildError(f"{shlex.join(command)} failed with status {result.returncode}:\n{result.stderr[-4000:]}")
