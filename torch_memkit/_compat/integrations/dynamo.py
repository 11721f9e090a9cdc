"""Tracing looks at the storage of every input, and guards compare dispatch keys, of which a cell has one more.

A guard that failed for that would compile the function again, and perhaps with other fusions.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import guards

from torch_memkit._compat.patches import surrounded
from torch_memkit._native import _C


def _compile(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The compiler tells storages apart as a save does, and writes none. So no tensor is fetched for it."""
    scope = _C.SavingScope()
    try:
        return original(*args, **kwargs)
    finally:
        scope.end()


def _add_tensor_guard(original: Callable[..., Any], manager: Any, /, *args: Any) -> Any:
    """The same check, which is made while no key of ours makes a difference."""
    match args:
        case (value, list(sizes), list(strides), str(), list(code), stack, type() as kind, keys, *rest) if (
            type(value) is kind
            and isinstance(value, torch.Tensor)
            and keys == torch._C._dispatch_keys(value)
            and not any(rest)
        ):
            shapes: Any = {"dynamic_dims_sizes": [sizes], "dynamic_dims_strides": [strides]}
            guard = _C.call_with_even_keys(functools.partial(guards.TensorGuards, **shapes), value)
            return manager.add_lambda_guard(functools.partial(_C.call_with_even_keys, guard.check), code, stack)
    return original(manager, *args)


PATCHES = {
    "torch._dynamo.convert_frame": lambda module: surrounded(module, "_compile", _compile),
    "torch._dynamo.guards": lambda _: surrounded(guards.GuardManager, "add_tensor_match_guard", _add_tensor_guard),
}
