"""A launch of a Triton kernel leases the tensors among its arguments. Any of them may be written."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from torch_memkit._compat.patches import surrounded
from torch_memkit._native import _C


def _launch(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    launch = functools.partial(run, *args, **kwargs)
    tensors = list(_tensors_in((*args, *kwargs.values())))
    return _C.run_foreign_kernel("triton", [], tensors, launch) if tensors else launch()


def _tensors_in(arguments: Iterable[object]) -> Iterator[torch.Tensor]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _tensors_in(argument)
        elif isinstance(argument, torch.Tensor) and _C.is_offloaded(argument):
            yield argument


PATCHES = {
    "triton.runtime.jit": lambda module: surrounded(module.JITFunction, "run", _launch),
    "triton.runtime.interpreter": lambda module: surrounded(module.InterpretedFunction, "run", _launch),
    # Inductor launches the kernels that it has written by itself.
    "torch._inductor.runtime.triton_heuristics": lambda module: surrounded(module.CachingAutotuner, "run", _launch),
}
