"""From a node to a call: an operator from the registry, and its arguments by name. No text is evaluated."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_memkit._compat.operators import Operator, Parameter, overloads
from torch_memkit.trace import _checks
from torch_memkit.trace._devices import Devices
from torch_memkit.trace._equivalents import equivalent
from torch_memkit.trace._nodes import Node
from torch_memkit.trace._storages import Storages
from torch_memkit.trace._values import Unrecorded, View, views_in

# The observer writes six decimals. Without this, Adam would divide zero by zero.
_SMALL = 1e-8
_SMALL_WHEN_ZERO = re.compile(r"\w+\.(eps|epsilon)|(_foreach_)?add\.(other|scalar)|clamp(_min)?\.min")
_NUMBERS = {torch.float64: 1.0, torch.int64: 1, torch.bool: True, torch.complex128: 1j}


@dataclass(eq=False, slots=True)
class Call:
    node: Node
    function: Callable[..., Any] | None = None
    reason: str = ""  # Why there is no function.
    arguments: dict[str, Any] = field(default_factory=dict)
    parameters: tuple[Parameter, ...] = ()
    casts: dict[str, Any] = field(default_factory=dict)  # By autocast: the arguments as the kernel saw them.
    is_view: bool = False
    name: str = field(init=False)  # With no namespace, and the same for an operator and its in-place form.

    def __post_init__(self) -> None:
        self.name = self.node.name.partition("::")[2].removesuffix("_")

    def views(self) -> list[View]:
        return list(views_in(list(self.arguments.values())))


def bind(node: Node, devices: Devices, storages: Storages) -> Call:
    try:
        operator = _look_up(node)
        call = Call(node, operator.function, parameters=operator.parameters, is_view=operator.is_view)
        inner = _under_autocast(node)
        for parameter, value, seen in zip(operator.parameters, node.inputs, (inner or node).inputs, strict=False):
            if _dtypes(value) != _dtypes(seen):
                call.casts[parameter.name] = seen
            call.arguments[parameter.name] = _argument(call, parameter, value if _dtypes(value) else seen, devices)
        if operator.takes_numbers and _is_number(other := call.arguments.get("other"), storages):
            call.arguments["other"] = _NUMBERS[other.dtype]  # type: ignore[union-attr]
        _checks.check(call.name, call.arguments, operator.parameters, node.outputs)
    except _checks.Refusal as refusal:
        return Call(node, reason=str(refusal))
    _keep_transfers(call)
    recorded = next((view.address[1] for view in views_in([node.inputs, node.outputs])), "")
    off_cuda = recorded != "cpu" and devices.place(recorded).type != "cuda"
    call.function = equivalent(node, off_cuda) or call.function
    return call


def _look_up(node: Node) -> Operator:
    _checks.check_name(node.name)
    candidates = list(overloads(node.name).values())
    if node.schema:
        name, _, overload = node.schema.partition("(")[0].partition(".")
        if name != node.name:
            raise _checks.Refusal("its schema is that of another operator")
        candidates = [operator for key, operator in overloads(name).items() if key == overload]
    if not candidates:
        raise _checks.Refusal(f"torch {torch.__version__} has no such operator")
    for operator in candidates:
        # Newer versions add parameters at the end, with defaults.
        given, rest = operator.parameters[: len(node.inputs)], operator.parameters[len(node.inputs) :]
        complete = len(given) == len(node.inputs) and not any(parameter.required for parameter in rest)
        if complete and (node.schema or all(map(_suits, given, node.inputs))):
            return operator
    raise _checks.Refusal(f"its {len(node.inputs)} arguments do not suit the operator in torch {torch.__version__}")


def _suits(parameter: Parameter, value: Any) -> bool:
    if value is None or value == []:
        return "Optional" in parameter.type or "List" in parameter.type
    return ("Tensor" in parameter.type, "List" in parameter.type) == (bool(_dtypes(value)), isinstance(value, list))


def _dtypes(value: Any) -> list[torch.dtype]:
    return [view.dtype for view in views_in(value)]


def _under_autocast(node: Node) -> Node | None:
    """Autocast casts the arguments inside the outermost call, and then makes the same call again."""
    inner = node.inner[-1] if node.inner else None
    if inner is None or (inner.name, inner.schema, len(inner.inputs)) != (node.name, node.schema, len(node.inputs)):
        return None
    shapes = [[[view.shape for view in views_in(value)] for value in each.inputs] for each in (node, inner)]
    return inner if shapes[0] == shapes[1] else None


def _argument(call: Call, parameter: Parameter, value: Any, devices: Devices) -> Any:
    result = next(views_in(call.node.outputs), None)
    if parameter.type == "Storage" and result is not None:
        call.node.inputs.append(shared := View(*(getattr(result, name) for name in View.__slots__)))
        return shared
    if parameter.type == "Stream":
        return None
    if "Device" in parameter.type and (value is not None or (result is not None and "pin" not in call.name)):
        return devices.place(result.address[1] if value is None and result else str(value))
    if parameter.name == "pin_memory" and not torch.accelerator.is_available():
        return False
    if isinstance(value, float) and value == 0 and _SMALL_WHEN_ZERO.fullmatch(f"{call.name}.{parameter.name}"):
        return _SMALL
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, Unrecorded):
            raise _checks.Refusal(f"its argument '{parameter.name}' is {item.what}, which the trace cannot describe")
    return value


def _is_number(value: Any, storages: Storages) -> bool:
    """Torch wraps a Python number in a tensor, so its value is lost. As a real tensor it would change the dtype."""
    scalar = isinstance(value, View) and not value.shape and value.dtype in _NUMBERS
    return scalar and value.address[1] in ("cpu", "") and not storages.is_known(value)


def _keep_transfers(call: Call) -> None:
    """A move between two devices stays a copy when both are replayed on one."""
    source, result = call.arguments.get("self"), next(views_in(call.node.outputs), None)
    if call.name == "to" and isinstance(source, View) and result is not None and result.address != source.address:
        call.arguments["copy"] = True
