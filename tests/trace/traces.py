"""Recording traces, writing them by hand, and watching what a replay computes."""

import json
import math
import os
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_ELEMENTS = {
    torch.float32: "float",
    torch.float16: "c10::Half",
    torch.int64: "long int",
    torch.uint8: "unsigned char",
}
_KINDS = {bool: "Bool", int: "Int", float: "Double", str: "String"}


def record(path, work):
    observer = torch.profiler.ExecutionTraceObserver().register_callback(str(path))
    observer.start()
    try:
        work()
    finally:
        observer.stop()
        observer.unregister_callback()
    return path


def public_trace(name):
    if "MEMKIT_TRACES" not in os.environ:
        pytest.skip("MEMKIT_TRACES does not name the folder of public traces")
    return Path(os.environ["MEMKIT_TRACES"]) / f"{name}.json.gz"


def outermost_calls(path):
    """The names of the aten calls that have no aten call above them, found the slow way."""
    nodes = {node["id"]: node for node in json.loads(path.read_text())["nodes"]}

    def is_inside_aten(node):
        parent = nodes.get(node["ctrl_deps"], node)
        return parent is not node and (parent["name"].startswith("aten::") or is_inside_aten(parent))

    return [node["name"] for node in nodes.values() if node["name"].startswith("aten::") and not is_inside_aten(node)]


class Tensor:
    """A tensor in a written trace."""

    def __init__(self, storage, *shape, dtype=torch.float32, device="cpu", offset=0, strides=None):
        self.value = [1000 + storage, storage, offset, math.prod(shape), dtype.itemsize, device]
        self.shape, self.type = list(shape), f"Tensor({_ELEMENTS[dtype]})"
        self.strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))] if strides is None else strides


def _columns(values):
    rows = [_row(value) for value in values]
    return {name: [row[place] for row in rows] for place, name in enumerate(("values", "shapes", "types", "strides"))}


def _row(value):
    if isinstance(value, Tensor):
        return value.value, value.shape, value.type, value.strides
    if isinstance(value, list):
        inner = _columns(value)
        return inner["values"], inner["shapes"], f"GenericList[{','.join(inner['types'])}]", inner["strides"]
    return ("<None>", [], "None", []) if value is None else (value, [], _KINDS[type(value)], [])


def document(*calls):
    """A trace of calls such as `("add.Tensor", [a, b, 1], [c])`."""
    nodes = []
    for number, (operator, inputs, outputs) in enumerate(calls, 2):
        operator = operator if "::" in operator else f"aten::{operator}"
        nodes.append(
            {
                "id": number,
                "name": operator.partition(".")[0],
                "ctrl_deps": 1,
                "inputs": _columns(inputs),
                "outputs": _columns(outputs),
                "attrs": [{"name": "op_schema", "type": "string", "value": f"{operator}(...)"}],
            }
        )
    return {"schema": "1.1.1-chakra.0.0.4", "nodes": nodes}


def write(folder, *calls, name="trace.json"):
    (folder / name).write_text(json.dumps(document(*calls), indent=1))
    return folder / name


class Watch(TorchDispatchMode):
    """Keeps the arguments and result of each call of the named operators."""

    def __init__(self, *names):
        super().__init__()
        self.names, self.calls = names, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.overloadpacket.__name__ in self.names:
            self.calls.append((*args, result))
        return result


class SlowNumbers(TorchDispatchMode):
    """Finds the operators that are given a NaN, or more than a stray denormal number."""

    def __init__(self):
        super().__init__()
        self.found, self.checked = set(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        writes_only = name in ("copy_", "fill_", "zero_", "uniform_", "bernoulli_") or "_like" in name or "new_" in name
        for tensor in tree_leaves(() if operator.is_view else args[writes_only:]):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and not tensor.is_sparse:
                denormal = (tensor != 0) & (tensor.abs() < torch.finfo(torch.float32).tiny)
                self.checked += 1
                if tensor.isnan().any() or denormal.sum() > tensor.numel() // 100:
                    self.found.add(name)
        return operator(*args, **(kwargs or {}))
