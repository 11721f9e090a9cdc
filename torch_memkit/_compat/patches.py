"""Replacing a function of torch's, or of another library's, for a while."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def assigned(owner: object, name: str, value: object) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)  # A class may only inherit it.
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)


@contextlib.contextmanager
def replaced(owner: object, name: str, stand_in: Callable[..., Any], applies: Callable[[], bool]) -> Iterator[None]:
    """Calls go to `stand_in` while `applies()`. Whoever imports the name meanwhile gets the original's work later."""
    original: Any = getattr(owner, name, None)
    is_open = True

    @functools.wraps(original or stand_in)
    def choose(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if is_open and applies() else original)(*args, **kwargs)

    try:
        with assigned(owner, name, choose):
            yield
    finally:
        is_open = False


def surrounded(owner: object, name: str, around: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """`around` gets the original function, and then the arguments of each call."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return assigned(owner, name, call)
