"""Making lazy tensors, and telling them apart."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch_memkit import _native, _nested, _supported
from torch_memkit._native import _C


@contextlib.contextmanager
def lazy_alloc() -> Iterator[None]:
    """Tensors made inside get their storage on first access, with the values that they would have had at once.

    The context is local to its thread, and nests.
    """
    _supported.require("lazy_alloc")
    outer = _C.exchange_lazy(True)
    try:
        yield
    finally:
        _C.exchange_lazy(outer)


def is_lazy(obj: Any) -> bool:
    """Whether any tensor in `obj` is still without storage. Touches nothing."""
    return _native.is_loaded() and any(map(_C.is_lazy, _nested.dense_tensors(obj)))
