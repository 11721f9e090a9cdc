"""Which calls the analysis may run on fake tensors. Anything that could be the user's own code is never run."""

import enum
import math
import types
from typing import Any

import torch

from torch_memkit._compat import graphs as compat
from torch_memkit.graph._operators import is_built_in


class Role(enum.Enum):
    WATCHED = enum.auto()  # Run. All that it does shows in the operators that it calls.
    SWITCH = enum.auto()  # Run, and kept in place: it changes how later nodes behave.
    DECLARED = enum.auto()  # Not run. An operator with no result, which its schema describes.
    EFFECT = enum.auto()  # Not run. It only reports.
    CHECK = enum.auto()  # Not run. It only raises.
    SUBGRAPH = enum.auto()  # Not run, and kept in place. It reaches no tensor but its arguments.
    OPAQUE = enum.auto()  # Not run, and kept in place. It may do anything.


_PLAIN_FUNCTIONS = {
    *(abs, bool, divmod, float, int, len, max, min, pow, round, slice, sum, tuple, list),
    *(value for value in vars(math).values() if callable(value) and not isinstance(value, type)),
    *(torch.tensor, torch.as_tensor, torch.asarray, torch.numel, torch.Size, torch.is_tensor),
    *(torch.sym_float, torch.sym_int, torch.sym_ite, torch.sym_max, torch.sym_min, torch.sym_not, torch.sym_sum),
    *compat.harmless_functions,
}
_OBSERVERS = {"MinMaxObserver", "PerChannelMinMaxObserver"}
# A tensor's other attributes, such as `grad`, are state that no operator shows.
_ATTRIBUTES = {"H", "T", "data", "device", "dtype", "imag", "itemsize", "layout", "mH", "mT", "ndim", "real", "shape"}
_ATTRIBUTES |= {"is_cpu", "is_cuda", "is_meta", "is_nested", "is_quantized", "is_sparse", "requires_grad"}
_SWITCHING_METHODS = {"detach_", "requires_grad_", "retain_grad"}
# They run autograd, or hand out the memory.
_OPAQUE_METHODS = {"backward", "const_data_ptr", "data_ptr", "numpy", "pin_memory", "record_stream", "share_memory_"}
_OPAQUE_METHODS |= {"storage", "tolist", "untyped_storage", "__array__", "__dlpack__", "__setattr__", "__delattr__"}
_OPAQUE_METHODS |= {"__getattribute__", "__setstate__", "__repr__", "__str__", "__format__"}


def is_transparent(module: torch.nn.Module) -> bool:
    """Whether calling it runs only torch's own code, its children aside."""
    return _is_torch_layer(type(module)) and "forward" not in vars(module) and not compat.has_hooks(module)


def _is_torch_layer(kind: type) -> bool:
    if kind.__module__ == "torch.ao.quantization.observer":
        return kind.__name__ in _OBSERVERS
    return kind.__module__.startswith("torch.nn.modules.") and kind is not torch.nn.SyncBatchNorm


def is_tensor_function(function: Any) -> bool:
    if isinstance(function, types.FunctionType):
        # `__module__` would not do, since `functools.wraps` copies it to anyone's wrapper.
        in_torch = function.__globals__.get("__name__") in compat.python_homes
        return in_torch and function.__module__ in compat.python_homes
    in_torch = isinstance(function, types.BuiltinFunctionType) and function.__module__ in compat.builtin_homes
    return in_torch and hasattr(torch.ops.aten, function.__name__)


def sole_overload(target: Any) -> Any:
    """The operator that `target` must resolve to, if there is but one, or else `target`."""
    if isinstance(target, compat.OpOverloadPacket) and len(names := target.overloads()) == 1:
        return getattr(target, names[0])
    return target


def method_role(name: str, receiver: Any) -> Role:
    if not isinstance(receiver, torch.Tensor):
        may_change_it = isinstance(receiver, list | dict | torch.Generator) and name != "get"
        return Role.OPAQUE if may_change_it else Role.WATCHED
    if name in _SWITCHING_METHODS:
        return Role.SWITCH
    is_private = name.startswith("_") and not name.endswith("__")
    return Role.OPAQUE if name in _OPAQUE_METHODS or is_private else Role.WATCHED


def function_role(function: Any, args: tuple[Any, ...]) -> Role:
    if isinstance(function, compat.OpOverload):
        return _operator_role(function)
    if isinstance(function, compat.OpOverloadPacket):
        roles = {_operator_role(getattr(function, name)) for name in function.overloads()}
        if len(roles) == 1 and (Role.DECLARED not in roles or sole_overload(function) is not function):
            return roles.pop()
        return Role.OPAQUE
    if isinstance(function, compat.HigherOrderOperator):
        return Role.SUBGRAPH
    first = args[0] if args else None
    if function is getattr:
        return Role.WATCHED if not isinstance(first, torch.Tensor) or args[1] in _ATTRIBUTES else Role.OPAQUE
    if isinstance(function, types.MethodDescriptorType | types.WrapperDescriptorType):
        is_tensor_method = getattr(torch.Tensor, function.__name__, None) is function
        return method_role(function.__name__, first) if is_tensor_method else Role.OPAQUE
    if not isinstance(function, types.FunctionType | types.BuiltinFunctionType | type):
        return Role.OPAQUE
    if function in (compat.set_grad_enabled, compat.enter_autocast, compat.exit_autocast):
        return Role.SWITCH
    if function is print:
        return Role.EFFECT
    if function in compat.assertions:
        return Role.CHECK
    if function.__module__ == "_operator" and not isinstance(function, type):
        changes_first = function.__name__ in ("setitem", "delitem", "iadd", "iconcat", "imul", "ior")
        return Role.OPAQUE if changes_first and isinstance(first, list | dict) else Role.WATCHED
    if is_tensor_function(function):
        is_special = function.__name__ in _SWITCHING_METHODS or function.__name__ in _OPAQUE_METHODS
        return method_role(function.__name__, first) if is_special else Role.WATCHED
    return Role.WATCHED if function in _PLAIN_FUNCTIONS else Role.OPAQUE


def _operator_role(operator: compat.OpOverload) -> Role:
    schema = compat.schema(operator)
    if is_built_in(operator):
        name = schema.name.partition("::")[2]
        if name in _SWITCHING_METHODS:
            return Role.SWITCH
        return Role.OPAQUE if name in ("_backward", "backward", "manual_seed", "set_data") else Role.WATCHED
    if operator.namespace == "profiler":
        return Role.EFFECT
    # One that takes no tensor can only be about global state, such as the current stream.
    if operator.namespace in ("c10d", "inductor", "streams") or not _takes_a_tensor(operator):
        return Role.OPAQUE
    if not schema.returns:
        return Role.DECLARED
    return Role.WATCHED if compat.has_only_a_fake_kernel_to_run(operator) else Role.OPAQUE


def _takes_a_tensor(operator: compat.OpOverload) -> bool:
    return any("Tensor" in str(argument.type) for argument in compat.schema(operator).arguments)
