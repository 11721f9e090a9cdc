"""Strides for schemas before 1.1.1, which have none. Taken as dense, a transposed or expanded tensor would be wrong."""

import contextlib
from typing import Any

import torch

from torch_memkit.trace._calls import Call
from torch_memkit.trace._values import View, views_in


class Strides:
    """Runs each view operator on tensors with no data, and remembers the strides of its results."""

    def __init__(self) -> None:
        # Tensors by where they lie and their shape, and then by id. Autograd unpacks a saved one under a new id.
        self._seen: dict[tuple[int, str], dict[tuple[int, tuple[int, ...]], dict[int, tuple[int, ...]]]] = {}

    def recall(self, view: View) -> None:
        if not view.strides_known and (seen := self._seen.get(view.address, {}).get((view.offset, view.shape))):
            view.strides = seen.get(view.tensor_id, next(iter(seen.values())))

    def learn(self, call: Call) -> None:
        results = [view for view in views_in(call.node.outputs) if not view.strides_known]
        if not results:
            return
        arguments = list(views_in(call.node.inputs))
        addresses = {view.address for view in arguments}
        for view in results:
            if view.address in addresses:
                self.recall(view)
            else:
                self._seen.pop(view.address, None)
        if call.is_view and all(view.address in addresses for view in results):
            self._run(call, results)
        for view in (*arguments, *results):
            alike = self._seen.setdefault(view.address, {}).setdefault((view.offset, view.shape), {})
            alike[view.tensor_id] = view.strides

    @staticmethod
    def _run(call: Call, results: list[View]) -> None:
        assert call.function is not None
        with contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError):
            made = call.function(**{name: _without_data(value) for name, value in call.arguments.items()})
            for view, tensor in zip(results, [made] if isinstance(made, torch.Tensor) else made, strict=True):
                if tensor.shape == view.shape:
                    view.strides = tensor.stride()


def _without_data(value: Any) -> Any:
    if isinstance(value, View):
        room = torch.empty(2**56, dtype=value.dtype, device="meta")
        return room.as_strided(value.shape, value.strides, value.offset)
    return [_without_data(item) for item in value] if isinstance(value, list) else value
