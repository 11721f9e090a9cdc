"""Making lazy tensors, and telling them apart."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch_memkit import _native, _nested, _supported


@contextlib.contextmanager
def lazy_alloc() -> Iterator[None]:
    """Tensors made inside get their storage on first access, with the values that they would have had at once.

    The context is local to its thread, and nests.
    """
    _supported.require("lazy_alloc")
    native = _native.extension()
    outer = native.exchange_lazy(True)
    try:
        yield
    finally:
        native.exchange_lazy(outer)


def is_lazy(obj: Any) -> bool:
    """Whether any tensor in `obj` is still without storage. Touches nothing."""
    native = _native.loaded_extension()
    return native is not None and any(map(native.is_lazy, _nested.dense_tensors(obj)))
