"""Standing in for a method of one module, so that its class, its copies and its pickles stay plain.

Hooks would not do. Wrappers such as PEFT's call `forward` directly, copies inherit hooks, and some of torch's layers
choose other kernels when they have one.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_memkit._compat import modules as compat

# Takes the module, the method that it stands in for, and that method's arguments.
Around = Callable[..., Any]


class Override:
    def __new__(cls, module: torch.nn.Module, name: str, around: Around) -> "Override":
        return super().__new__(_class_for(f"{type(module).__module__}.{type(module).__qualname__}.{name}"))

    def __init__(self, module: torch.nn.Module, name: str, around: Around) -> None:
        self.around: Around | None = around
        self.__name__ = name
        self._module = weakref.ref(module)  # So that dropping the model frees it at once.
        self.inner: Callable[..., Any] | None = vars(module).get(name)

    def install(self) -> None:
        module = self._owner()
        vars(module)[self.__name__] = self
        for name in compat.COPYING_METHODS:
            if not isinstance(vars(module).get(name), Override):
                vars(module)[name] = Override(module, name, _plain_copy)

    def remove(self) -> None:
        """If something else has wrapped it since, it stays, and does nothing."""
        self.around = None
        if (module := self._module()) is None:
            return
        state = vars(module)
        _strip(state, lambda override: override.around is None)
        if all(value.around is _plain_copy for value in state.values() if isinstance(value, Override)):
            _strip(state, lambda override: True)

    def _owner(self) -> torch.nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError(f"this is the {self.__name__} method of a model that no longer exists.")
        return module

    def _plain(self) -> Callable[..., Any]:
        module = self._owner()
        return self.inner or types.MethodType(getattr(type(module), self.__name__), module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._owner()
        # Torch's compiler cannot follow the making of a bound method.
        method = self.inner or functools.partial(getattr(type(module), self.__name__), module)
        return method(*args, **kwargs) if self.around is None else self.around(module, method, *args, **kwargs)

    # Libraries look at a method to learn its arguments.
    __wrapped__ = property(_plain)
    __signature__ = property(lambda self: inspect.signature(self._plain()))
    __code__ = property(lambda self: self._plain().__code__)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a class that copies its attributes by itself."""
        module = self._owner()
        return functools.partial, (self.inner,) if self.inner else (getattr(type(module), self.__name__), module)


@functools.cache
def _class_for(method: str) -> type[Override]:
    """Torch's compiler counts variants, and learns which sizes vary, by code object. So each method has its own."""
    call = types.FunctionType(Override.__call__.__code__.replace(co_name=method), globals())
    return type(Override.__name__, (Override,), {"__call__": call})


class Overrides:
    """Several, which come and go together. Once they are installed only their modules hold them, so that an owner of
    this that is also their `around` dies with the model.
    """

    def __init__(self, overrides: Iterable[Override]) -> None:
        self._waiting = list(overrides)
        self._all = weakref.WeakSet(self._waiting)

    def install(self) -> None:
        for override in self._waiting:
            override.install()
        self._waiting = []

    def remove(self) -> None:
        self._waiting = []
        for override in list(self._all):
            override.remove()


def overrides_of(module: torch.nn.Module, name: str) -> list[Override]:
    """From the outermost to the innermost."""
    found, method = [], vars(module).get(name)
    while isinstance(method, Override):
        found.append(method)
        method = method.inner
    return found


def _strip(state: dict[str, Any], is_unwanted: Callable[[Override], bool]) -> None:
    for name in list(state):
        while isinstance(method := state.get(name), Override) and is_unwanted(method):
            if method.inner is None:
                del state[name]
            else:
                state[name] = method.inner


def _plain_copy(module: torch.nn.Module, method: Callable[[], Any]) -> Any:
    """`method` gives a replica of the module, or the state for one."""
    copy = method()
    if isinstance(copy, torch.nn.Module):
        for override in overrides_of(module, "forward"):
            getattr(override.around, "note_replica", lambda: None)()
    copy = dict(copy) if isinstance(copy, dict) else copy
    _strip(copy if isinstance(copy, dict) else getattr(copy, "__dict__", {}), lambda override: True)
    return copy
