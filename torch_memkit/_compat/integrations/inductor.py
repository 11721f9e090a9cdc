"""Inductor's generated Python allocates buffers and hands them to kernels, all without the dispatcher.

The graph stays as it is, since other fusions would give other bits. Only the names that its Python calls are given
other meanings, so that its buffers are cells and each kernel leases its own arguments.
"""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_memkit._compat.patches import assigned, surrounded
from torch_memkit._native import _C

_CPP_KERNEL = re.compile(r"^(\w+) = async_compile\.cpp_pybinding\(\[(.*?)\]", re.MULTILINE)
_IS_LEASING = "_torch_memkit_is_leasing"


@contextlib.contextmanager
def _patch(output_code: Any) -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        patches.enter_context(surrounded(output_code.CompiledFxGraph, "__call__", functools.partial(_call, patches)))
        yield


def _call(patches: contextlib.ExitStack, original: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
    call = functools.partial(original, graph, inputs)
    # A CUDA graph keeps every address, and has its own memory.
    if getattr(graph, "cudagraph_info", True) is not None:
        return _C.run_without_making_cells(call)
    if not getattr(graph, _IS_LEASING, False):
        patches.enter_context(assigned(graph, _IS_LEASING, True))
        _replace_names(graph, patches)
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    # What is not known here, such as a wrapper in C++, has its addresses until the graph returns.
    return _C.run_in_account_of(tensors, functools.partial(_C.run_with_passing_addresses, call), with_factories=False)


def _replace_names(graph: Any, patches: contextlib.ExitStack) -> None:
    with contextlib.suppress(AttributeError):
        stand_ins: dict[str, Callable[..., Any]] = {
            "empty_strided_cpu": functools.partial(_empty, torch.device("cpu")),
            "empty_strided_cuda": functools.partial(_empty, torch.device("cuda")),
            "reinterpret_tensor": _reinterpret,
            "copy_if_misaligned": functools.partial(_run_kernel, [False]),
        }
        for name, types in _CPP_KERNEL.findall(graph.source_code):
            stand_ins[name] = functools.partial(_run_kernel, ["const " not in each for each in types.split(",")])
        for module in list(sys.modules["torch._inductor.codecache"].PyCodeCache.modules):
            # Two graphs with the same code may share a module.
            if module.key == graph.cache_key and not hasattr(module, _IS_LEASING):
                patches.enter_context(assigned(module, _IS_LEASING, True))
                for name in stand_ins.keys() & vars(module).keys():
                    patches.enter_context(
                        assigned(module, name, functools.partial(stand_ins[name], vars(module)[name]))
                    )


def _empty(device: torch.device, original: Callable[..., Any], *args: Any) -> Any:
    return _C.empty_in_account(device, *args) if len(args) == 3 else original(*args)


def _reinterpret(original: Callable[..., Any], tensor: Any, sizes: Any, strides: Any, offset: int = 0) -> Any:
    is_ordinary_cell = _C.is_offloaded(tensor) and not (tensor.is_conj() or tensor.is_neg())
    return (_C.reinterpret if is_ordinary_cell else original)(tensor, sizes, strides, offset)


def _run_kernel(is_written: Sequence[bool], kernel: Callable[..., Any], *args: Any) -> Any:
    reads: list[torch.Tensor] = []
    writes: list[torch.Tensor] = []
    for place, argument in enumerate(args):
        if isinstance(argument, torch.Tensor):
            (writes if len(args) != len(is_written) or is_written[place] else reads).append(argument)
    return _C.run_foreign_kernel("inductor", reads, writes, functools.partial(kernel, *args))


PATCHES = {"torch._inductor.output_code": _patch}
