"""Running a plan."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from torch_memkit._compat.operators import is_out_of_host_memory
from torch_memkit.trace import _saved, _supervisor
from torch_memkit.trace._calls import Call
from torch_memkit.trace._clock import Clock, Progress
from torch_memkit.trace._collectives import Collectives
from torch_memkit.trace._devices import Devices
from torch_memkit.trace._plan import Plan, Step
from torch_memkit.trace._tensors import Tensors
from torch_memkit.trace._values import Storage, View

ALLOCATION = ""  # The clock's name for it, which no operator has.


class Runner:
    def __init__(self, plan: Plan, devices: Devices, collectives: Collectives) -> None:
        self.clock = Clock(devices.target)
        self.replayed: Counter[str] = Counter()
        self.skipped: Counter[str] = Counter()
        self.reasons: dict[str, str] = {}
        self._plan, self._collectives, self._tensors = plan, collectives, Tensors(plan, devices)

    def prepare(self, *, lazy: bool) -> None:
        """Drop what the last iteration computed, and allocate the inputs unless that is to wait."""
        live = self._tensors.live
        for storage in [storage for storage in live if storage.origin != "input"]:
            del live[storage]
        if not lazy:
            try:
                self._allocate(self._plan.inputs)
            except RuntimeError as error:
                raise _fatal(error, "before the first call") or error from None

    def iterate(self, progress: Progress) -> None:
        for step in self._plan.steps:
            _supervisor.position[0] = step.call.node.id
            try:
                self._step(step)
            except RuntimeError as error:
                raise _fatal(error, f"at {step.call.node}") or error from None
            for storage in step.frees:
                self._tensors.live.pop(storage, None)
            progress.advance()
        self._collectives.finish()

    def release(self) -> None:
        self._tensors.live.clear()

    def _allocate(self, storages: Iterable[Storage]) -> None:
        for storage in storages:
            if storage not in self._tensors.live:
                start = self.clock.mark()
                self._tensors.allocate(storage)
                self.clock.charge(ALLOCATION, start)

    def _step(self, step: Step) -> None:
        call, name, reason = step.call, step.call.node.name, step.call.reason
        if call.function is not None:
            self._allocate(step.reads)
            self._collectives.wait_for(call, step.reads)
            try:
                self._call(step)
            except Exception as error:  # Operators raise many kinds, and one that fails must not end the replay.
                if _fatal(error, ""):
                    raise
                reason = "it failed: " + str(error).strip().partition("\n")[0][:300]
        if reason:
            self.skipped[name] += 1
            self.reasons.setdefault(name, f"{reason} (node {call.node.id})")
        else:
            self.replayed[name] += 1
        for _, _, _, storage in step.results:
            if storage not in self._tensors.live:
                self._allocate([storage] if storage in self._plan.read else [])
            elif storage in self._plan.blank and storage.size:
                start = self.clock.mark()
                self._tensors.fill(storage)
                self.clock.charge(ALLOCATION, start)
        if step.saved:
            self._allocate(step.saved)

    def _call(self, step: Step) -> None:
        call, tensors = step.call, self._tensors
        assert call.function is not None
        arguments = call.arguments.copy()
        for name, value in step.tensors:
            arguments[name] = tensors.build(value)
        for name, item, apply, _ in step.repairs:
            holder: Any = arguments if item is None else arguments[name]
            key = name if item is None else item
            holder[key] = apply(holder[key])
        if call.name == "set" and any(parameter.type == "Storage" for parameter in call.parameters):
            arguments["source"] = arguments["source"].untyped_storage()
        start = self.clock.mark()
        given = {**arguments, **_cast(call, arguments)} if call.casts else arguments
        # Autograd refuses to write into a tensor that needs a gradient.
        if step.saved and not any(parameter.written for parameter in call.parameters):
            result, saved = _saved.run_and_keep(call.name, call.function, given)
            for storage, tensor in _saved.match(step.saved, saved, [*arguments.values(), result]).items():
                tensors.adopt(storage, tensor)
        else:
            result = call.function(**given)
        self.clock.charge(call.node.name, start)
        results = result if isinstance(result, tuple) else (result,)
        for place, item, numel, storage in step.results:
            tensors.adopt(storage, _item(_item(results, place), item), numel)


def _cast(call: Call, arguments: dict[str, Any]) -> dict[str, Any]:
    def like(value: Any, seen: Any) -> Any:
        if isinstance(seen, list):
            return list(map(like, value, seen))
        return value.to(seen.dtype) if isinstance(seen, View) and isinstance(value, torch.Tensor) else value

    return {name: like(arguments[name], seen) for name, seen in call.casts.items()}


def _item(values: Any, place: int | None) -> Any:
    if place is None:
        return values
    return values[place] if isinstance(values, list | tuple) and place < len(values) else None


def _fatal(error: Exception, where: str) -> Exception | None:
    """The error to raise if the replay cannot go on."""
    if isinstance(error, torch.OutOfMemoryError) or is_out_of_host_memory(error):
        return torch.OutOfMemoryError(f"out of memory {where}: {error}")
    return RuntimeError(f"the device failed {where}: {error}") if isinstance(error, torch.AcceleratorError) else None
