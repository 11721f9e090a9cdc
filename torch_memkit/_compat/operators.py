"""The private torch APIs that the replayer uses: the operator registry, and private operators."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Parameter(NamedTuple):
    name: str
    type: str  # Such as "Optional[ScalarType]".
    written: bool
    is_out: bool
    required: bool


class Operator(NamedTuple):
    function: Callable[..., Any]
    parameters: tuple[Parameter, ...]
    is_view: bool  # Whether it may return its input's storage, unchanged.
    takes_numbers: bool  # Whether a Python number may stand for a tensor.


@functools.lru_cache(maxsize=8192)
def overloads(name: str) -> dict[str, Operator]:
    """The overloads of `aten::name` that the dispatcher serves. TorchScript's builtins, such as `save`, are not."""
    if not re.fullmatch(r"aten::[A-Za-z0-9_]{1,200}", name):
        return {}
    short, found = name.removeprefix("aten::"), {}
    for schema in torch._C._jit_get_schemas_for_operator(name):
        if not torch._C._dispatch_has_kernel(f"{name}.{schema.overload_name}".rstrip(".")):
            continue
        parameters = tuple(
            Parameter(a.name, str(a.real_type), a.is_write, a.is_out, not a.has_default_value())
            for a in schema.arguments
        )
        found[schema.overload_name] = Operator(
            getattr(getattr(torch.ops.aten, short), schema.overload_name or "default"),
            parameters,
            any(a.alias_info is not None and not a.is_write for a in schema.arguments),
            torch._C._should_allow_numbers_as_tensors(short),
        )
    return found


def is_out_of_host_memory(error: Exception) -> bool:
    """The CPU's allocator raises a plain RuntimeError."""
    return "DefaultCPUAllocator" in str(error)


def cpu_attention(*arguments: Any, **options: Any) -> Any:
    """The result of fused attention, and its logsumexp."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*arguments, **options)


def cpu_attention_backward(*arguments: Any, **options: Any) -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*arguments, **options)


def softmax_backward(gradient: torch.Tensor, output: torch.Tensor, dim: int, *, log: bool) -> torch.Tensor:
    function = torch._log_softmax_backward_data if log else torch._softmax_backward_data
    return function(gradient, output, dim, output.dtype)
