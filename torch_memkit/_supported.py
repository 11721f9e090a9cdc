"""Disabling one tool, and only that one, when the installed torch is not as the tool assumes."""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import torch

from torch_memkit import _native


class UnsupportedTorchError(RuntimeError):
    """A tool cannot keep its promise on this version of torch."""


def require(tool: str, *, extension: bool = True) -> None:
    """Raise unless the tool's assumptions hold. Without `extension`, only those of its Python are checked."""
    if failure := _failure(tool, False) or (extension and _failure(tool, True)):
        raise UnsupportedTorchError(failure)


@contextlib.contextmanager
def importing(namespace: dict[str, Any], *names: str) -> Iterator[None]:
    """Around the import of `names`. If torch lacks something that they import, they raise when they are used."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        namespace.update({name: _Disabled(_message(name, error)) for name in names})


class _Disabled:
    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedTorchError(self._message)

    def __getattr__(self, name: str) -> "_Disabled":
        """For the functions of `memkit.pinned`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return self


@functools.cache
def _failure(tool: str, of_extension: bool) -> str | None:
    from torch_memkit._compat.assumptions import BY_TOOL, ON_THE_CALLING_THREAD

    plain, native = BY_TOOL[tool]
    if of_extension:
        _native.extension()
    # A new thread has none of the caller's modes: grad, inference, autocast, a default device, or our own.
    with ThreadPoolExecutor(1) as thread:
        try:
            for check in native if of_extension else plain:
                check() if check in ON_THE_CALLING_THREAD else thread.submit(check).result()
        except Exception as error:
            return _message(tool, error)
    return None


def _message(tool: str, error: BaseException) -> str:
    cause = str(error).strip().partition("\n")[0]
    return (
        f"torch-memkit's {tool} is disabled, because torch {torch.__version__} is not as it assumes: {cause} "
        "Use a torch that is listed in docs/install.md, and report this with the output of `torch-memkit doctor`."
    )
