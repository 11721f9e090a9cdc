"""Loading the C++ extension. `_C` stands for it, and `records` has the data that crosses to and from it."""

import functools
import importlib.util
from types import ModuleType

from torch_memkit._native import build
from torch_memkit._warn import warn

_ADVICE = "Fix that and run `torch-memkit build`."


def extension() -> ModuleType:
    """Load it now, or raise."""
    loaded = _load()
    if isinstance(loaded, str):
        raise build.BuildError(f"torch-memkit needs its C++ extension for this call, but {loaded}\n{_ADVICE}")
    return loaded


@functools.cache
def is_available() -> bool:
    """Load it now, or warn once. For calls that torch can serve by itself."""
    loaded = _load()
    if isinstance(loaded, str):
        warn(f"torch-memkit is using torch's own allocator: {loaded}\n{_ADVICE}")
    return not isinstance(loaded, str)


def is_loaded() -> bool:
    """Whether something has loaded it. Until then nothing is lazy and nothing is in the pool."""
    return _load.cache_info().currsize > 0 and not isinstance(_load(), str)


@functools.cache
def _load() -> ModuleType | str:
    """The extension, or why there is none. A failure is remembered so that no loop compiles again and again.

    Threads may get here together. The build has its own lock, and Python initializes a library once.
    """
    try:
        library = build.build()
    except build.BuildError as error:
        return str(error)
    spec = importlib.util.spec_from_file_location("torch_memkit._C", library)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        return f"the cached build does not load ({error}). Delete {library}."
    return module
