"""Hearing that a module has been imported, without importing it."""

import contextlib
import importlib.machinery
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def after_import(name: str, hear: Callable[[ModuleType], None]) -> Iterator[None]:
    """`hear` gets the module once: now if it has been imported, or else when it is."""
    if name in sys.modules:
        hear(sys.modules[name])
    else:
        _finder.waiting[name] = hear
        if _finder not in sys.meta_path:
            sys.meta_path.insert(0, _finder)
    try:
        yield
    finally:
        if _finder.waiting.get(name) is hear:
            del _finder.waiting[name]


class _Finder:
    """It stays once it is in place, since another thread may be walking the list of finders."""

    def __init__(self) -> None:
        self.waiting: dict[str, Callable[[ModuleType], None]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in self.waiting else None
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return None
        loader: Any = spec.loader

        def execute_and_tell(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            if hear := self.waiting.pop(name, None):
                hear(module)

        loader.exec_module = execute_and_tell
        return spec


_finder = _Finder()
