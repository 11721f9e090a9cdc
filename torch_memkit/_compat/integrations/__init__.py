"""Leases for the libraries that take tensors' addresses without the dispatcher, one module for each.

Code that takes an address keeps it for as long as the tensor lives, which is safe, and keeps the tensor resident.
Each module here knows when its library is done sooner. None imports its library. If a library lacks what its module
expects, it is left as it is, and so its tensors stay resident.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from torch_memkit._compat.imports import after_import
from torch_memkit._compat.integrations import ddp, dynamo, fsdp, inductor, triton

Patch = Callable[[Any], contextlib.AbstractContextManager[object]]

_PATCHES: dict[str, Patch] = {**ddp.PATCHES, **dynamo.PATCHES, **fsdp.PATCHES, **inductor.PATCHES, **triton.PATCHES}


class Integrations:
    """While this lives, each of the libraries is patched, as soon as the program has imported it."""

    _shared: ClassVar["weakref.ref[Integrations] | None"] = None

    def __init__(self) -> None:
        patches = contextlib.ExitStack()
        weakref.finalize(self, patches.close).atexit = False
        for name, patch in _PATCHES.items():
            patches.enter_context(after_import(name, functools.partial(_apply, patches, patch)))

    @classmethod
    def shared(cls) -> "Integrations":
        integrations = (cls._shared and cls._shared()) or cls()
        cls._shared = weakref.ref(integrations)
        return integrations


def _apply(patches: contextlib.ExitStack, patch: Patch, module: object) -> None:
    with contextlib.suppress(AttributeError):
        patches.enter_context(patch(module))
