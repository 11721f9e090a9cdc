"""Calls that must not be made. Public operators check their arguments; these would crash, or act outside tensors."""

import math
import re
from typing import Any

from torch_memkit._compat.operators import Parameter
from torch_memkit.trace._values import MOST_DIMENSIONS, View, views_in

_FILES = re.compile(r"aten::(from_file|save|load)")
_PROCESS = re.compile(r"aten::(_print|_backward|_cufft_\w+|_test_\w+|_foobar)")
_UNCHECKED = re.compile(r"aten::(_nested_\w+|_sparse_(compressed|[cb]s[rc])_tensor\w*|_jagged_\w+|_padded_dense_\w+)")
_TRUSTING = re.compile(r"(pool|pad)[123]d\w*_backward$|attention_for_cpu")

_ENUM_SIZES = {"ScalarType": 46, "Layout": 8, "MemoryFormat": 4}
# Kernels divide by these.
_POSITIVE = {"groups", "group", "num_groups", "dilation", "kernel_size", "num_heads", "num_head", "stride"}
_NORM_STATISTICS = {"running_mean", "running_var", "save_mean", "save_invstd", "save_var", "save_var_transform"}


class Refusal(Exception):
    """Why a call is skipped."""


def check_name(name: str) -> None:
    if _FILES.fullmatch(name):
        raise Refusal("refused, because it touches files")
    if _PROCESS.fullmatch(name):
        raise Refusal("refused, because it acts on the process and not on tensors")
    if _UNCHECKED.fullmatch(name):
        raise Refusal("refused, because it trusts offsets that the trace does not hold")


def check(name: str, arguments: dict[str, Any], parameters: tuple[Parameter, ...], results: list[Any]) -> None:
    for parameter in parameters:
        if "file" in parameter.name:
            raise Refusal("refused, because it touches files")
        if parameter.name in arguments and not _is_valid(name, parameter, arguments[parameter.name]):
            raise Refusal(f"its argument '{parameter.name}' is out of range or of the wrong kind")
    result = next(views_in(results), None)
    size = arguments.get("size")
    # The check of what fits has seen only the recorded result.
    if result is not None and _are_ints(size) and min(size, default=0) >= 0 and math.prod(size) > result.numel:  # type: ignore[arg-type]
        raise Refusal("its argument 'size' is larger than its recorded result")
    if (
        _TRUSTING.search(name)
        and all(not p.is_out for p in parameters)
        and len({view.numel > 0 for view in views_in(list(arguments.values()))}) > 1
    ):
        raise Refusal("some of its tensors are empty and others are not")
    for key, expected in _expected_shapes(name, arguments).items():
        view = arguments.get(key)
        unused = key.startswith("save") and not arguments.get("train", True)
        if isinstance(view, View) and not unused and not _has_shape(view, expected):
            raise Refusal(f"its argument '{key}' has the shape {list(view.shape)}, which does not suit the others")


def _is_valid(name: str, parameter: Parameter, value: Any) -> bool:
    kind = parameter.type.removeprefix("Optional[").rstrip("]")
    if value is None:
        return True
    if kind in _ENUM_SIZES:
        return isinstance(value, int) and 0 <= value < _ENUM_SIZES[kind]
    if ("Tensor" in kind or kind == "Storage") != (next(views_in(value), None) is not None):
        return "Tensor" in kind and (parameter.name == "other" or isinstance(value, list))
    if value == [] and parameter.name in ("padding", "kernel_size"):
        return False
    if parameter.name == "dim" and _are_ints(value):
        return all(abs(dim) <= MOST_DIMENSIONS for dim in value)
    if parameter.name in _POSITIVE and not ("strided" in name or name in ("set", "_reshape_alias")):
        numbers = value if isinstance(value, list) else [value]
        return _are_ints(numbers) and all(number > 0 for number in numbers)
    return True


def _are_ints(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, int) for item in value)


def _has_shape(view: View, expected: int | tuple[int, ...]) -> bool:
    return view.numel == expected if isinstance(expected, int) else view.shape == expected


def _expected_shapes(name: str, arguments: dict[str, Any]) -> dict[str, int | tuple[int, ...]]:
    """Shapes or element counts that a kernel takes on trust, because only autograd calls it."""
    match arguments:
        case {"input": View(shape=shape)} if "batch_norm" in name and len(shape) > 1:
            gradients = dict.fromkeys(("grad_out", "grad_output"), shape)
            return {**dict.fromkeys((*_NORM_STATISTICS, "weight", "bias"), shape[1]), **gradients}
        case {"input": View(shape=shape), "normalized_shape": list(last)} if name.endswith("norm_backward"):
            rows = math.prod(shape[: len(shape) - len(last)])
            return {"grad_out": shape, "mean": rows, "rstd": rows}
        case {"input": View(shape=shape), "N": int(n), "group": int(groups)}:
            return {"grad_out": shape, "mean": n * groups, "rstd": n * groups}
        case {"output": View(shape=shape)} if name.endswith("softmax_backward_data"):
            return {"grad_output": shape}
        case {"query": View(shape=(batch, heads, length, width)), "key": View(shape=(_, fewer, keys, _))} if (
            "attention_for_cpu" in name
        ):
            query, key = (batch, heads, length, width), (batch, math.gcd(heads, fewer), keys, width)
            return {"grad_out": query, "out": query, "logsumexp": query[:3], "key": key, "value": key}
        case {"self": View(shape=shape), "grad_output": View(shape=pooled)} if "pool" in name and "unpool" not in name:
            kept = len(shape) - (3 if "3d" in name else 2)
            return {"indices": pooled, "grad_output": (*shape[:kept], *pooled[kept:])}
    return {}
