"""Python runs this as it starts, in each process of a program under `torch-memkit run`.

It imports no torch, since a program may first set variables that torch reads only once. The budget begins when the
program has imported torch itself, which is before it can make a tensor.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


class _AfterImportingTorch:
    """If the program imports this package first, the budget waits for the end of that import."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._is_importing = settings, False

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name not in ("torch", "torch_memkit") or self._is_importing:
            return None
        specs = (finder.find_spec(name, None) for finder in sys.meta_path if not isinstance(finder, type(self)))
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader

        def execute_and_begin(module: ModuleType) -> None:
            del loader.exec_module
            self._is_importing = True
            loader.exec_module(module)
            sys.meta_path.remove(self)
            # The module is complete. Without this, the budget's own threads would wait for the end of this call.
            vars(spec)["_initializing"] = False
            self._begin()

        loader.exec_module = execute_and_begin
        return spec

    def _begin(self) -> None:
        # The package may have been run from a checkout that is not installed.
        sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(_HERE))))
        position = len(sys.path) - 1
        try:
            program = importlib.import_module("torch_memkit.running._program")
        finally:
            del sys.path[position]
        program.begin(**self._settings)


def _start() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != _HERE]
    settings = json.loads(os.environ.get("TORCH_MEMKIT_RUN", "{}"))
    # Another environment may have another torch, or another Python.
    if settings.pop("prefix", None) == sys.prefix:
        sys.meta_path.insert(0, _AfterImportingTorch(settings))
    # This module stands in front of any other of its name.
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize")) and spec.loader:
        other = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(other)


_start()
