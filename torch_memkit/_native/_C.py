"""Stands for the extension, and loads it when one of its names is first used. `_C.pyi` has their types."""

from typing import Any

from torch_memkit import _native


def __getattr__(name: str) -> Any:
    if name.startswith("_"):  # Tools that inspect modules ask for these, and must not start a build.
        raise AttributeError(name)
    globals()[name] = found = getattr(_native.extension(), name)
    return found
