"""Running forward passes under a budget, and choosing the plan of each backward pass.

The model's Python runs once for each call. A pass that has not been seen before keeps what fits, is planned when it
ends, and makes up for what it lacks by running operators again.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from torch_memkit import _nested
from torch_memkit._native import _C
from torch_memkit._sizes import format_size
from torch_memkit._warn import warn
from torch_memkit.checkpoint._workload import CompiledPlan, Conditions, Missing, Workload
from torch_memkit.step._backward_memory import searches_for_algorithms
from torch_memkit.streams._transfer import start_engine

MOST_WORKLOADS = 256
_MOST_FORWARD_PLANS = 4


@dataclasses.dataclass
class PassState:
    """What one pass is doing."""

    workload: Workload
    conditions: Conditions
    planned: CompiledPlan
    compiled: CompiledPlan  # The planned one, unless the forward pass kept something else.
    readings: "_C.Readings | None"  # None for an example.
    greedy_peak: int | None  # As measured, if its forward pass had no plan and kept all that fitted.
    held: frozenset[int] | None = None  # By the program, once the backward pass has begun.
    can_learn: bool = True


class Driver:
    def __init__(self, budget: int, offload: bool) -> None:
        self.budget, self._offload = budget, offload
        self.latest: PassState | None = None
        self._workloads: collections.OrderedDict[int, tuple[_Inputs, Workload]] = collections.OrderedDict()
        self._warned = False

    def run(self, model: torch.nn.Module, call: Callable[[], Any], inputs: Any, is_example: bool = False) -> Any:
        parameters = list(model.parameters())
        tensors = [leaf for leaf in _nested.leaves(inputs) if isinstance(leaf, torch.Tensor)]
        device = _device_of([*parameters, *tensors])
        if device.type == "meta":
            return call()
        if _C.is_capturing(device):  # Generators cannot be copied there, and a graph keeps its memory anyway.
            warn("auto_checkpoint does nothing during CUDA graph capture.")
            return call()
        _give_storage([*parameters, *model.buffers(), *tensors])
        self.learn()
        described, missing = _Inputs.of(model, tensors, device), _missing_gradients(parameters)
        offload = self._offload and device.type != "cpu"
        if offload:
            start_engine(device)
        recorded = _C.Pass(
            device, self.budget, [] if is_example else self._forward_plans(described, missing), is_example
        )
        with contextlib.closing(recorded):
            with torch.autograd.graph.saved_tensors_hooks(recorded.pack, _C.Saved.unpack):
                output = call()
            recorded.stop()
            if not recorded.has_ops():
                return output
            signature = recorded.signature()
            is_new = signature not in self._workloads
            if not is_new:
                workload = self._workloads.pop(signature)[1]
            else:
                indices = {id(parameter): index for index, parameter in enumerate(parameters)}
                workload = Workload(recorded, list(_tensors_in(output)), indices, device, offload)
            self._workloads[signature] = described, workload
            if len(self._workloads) > MOST_WORKLOADS:
                self._workloads.popitem(last=False)
            self.latest = self._begin(recorded, workload, self._expect(workload, missing), is_example)
            self.latest.can_learn = not (is_new and searches_for_algorithms(device))
            recorded.on_backward(_BeforeBackward(self.latest, self.budget, parameters))
        return output

    def learn(self) -> None:
        """From the latest backward pass, if it was the first of its kind or went over the budget."""
        state = self.latest
        if state is None or state.held is None or state.readings is None or not state.can_learn:
            return
        state.can_learn = False
        rows, conditions = state.readings.rows(), state.conditions._replace(held=state.held)
        peak = max((max(row.peak_before, row.own_peak) for row in rows), default=0)
        if self._warned or (state.workload.is_measured(conditions.missing) and peak <= self.budget):
            return
        if not state.workload.learn(conditions, state.compiled, rows, self.budget) and peak > self.budget:
            self._warned = True
            warn(
                f"auto_checkpoint measured a peak of {format_size(peak)}, over the budget of "
                f"{format_size(self.budget)}. Work outside the model, such as the loss, leaves too little room."
            )

    def _expect(self, workload: Workload, missing: Missing) -> Conditions:
        latest = self.latest
        drops_outputs = latest is not None and latest.held is not None and latest.held <= latest.workload.losses
        return workload.expect(missing, self.budget, drops_outputs)

    def _begin(self, recorded: "_C.Pass", workload: Workload, conditions: Conditions, is_example: bool) -> PassState:
        found = workload.compiled_plan(conditions, self.budget)
        if found is None:
            raise workload.refusal(conditions, self.budget)
        compiled = found[0] if is_example else _from_here(recorded, workload, conditions, found[0], self.budget)
        return PassState(
            workload,
            conditions,
            found[0],
            compiled,
            None if is_example else recorded.follow(compiled.native),
            recorded.greedy_peak(),
        )

    def _forward_plans(self, inputs: "_Inputs", missing: Missing) -> list["_C.ForwardPlan"]:
        """Of the latest passes with these very inputs, or else of those with the nearest larger ones."""
        known = [
            (other.size, workload) for other, workload in reversed(self._workloads.values()) if other.covers(inputs)
        ]
        nearest = min((size for size, _ in known), default=0)
        workloads = [workload for size, workload in known if size == nearest][:_MOST_FORWARD_PLANS]
        return [found[1] for w in workloads if (found := w.compiled_plan(self._expect(w, missing), self.budget))]


class _BeforeBackward:
    """Checks, at the start of each backward pass, what the end of the forward pass had to assume."""

    def __init__(self, state: PassState, budget: int, parameters: Sequence[torch.nn.Parameter]) -> None:
        self._state, self._budget, self._parameters = state, budget, parameters

    def __call__(self, recorded: "_C.Pass", keeps_graph: bool) -> None:
        state, workload = self._state, self._state.workload
        conditions, compiled = state.conditions, state.compiled
        is_first, held = state.held is None, frozenset(recorded.held_by_program())
        state.held = held
        workload.note_held(held)
        # A gradient that was dropped since the forward pass began comes back without raising the peak.
        state.can_learn &= is_first and not keeps_graph and _missing_gradients(self._parameters) == conditions.missing
        if not held <= conditions.held:
            conditions = conditions._replace(held=held)
            found = workload.compiled_plan(conditions, self._budget)
            if found is None:
                raise workload.refusal(conditions, self._budget)
            compiled = found[0]
        compiled = _from_here(recorded, workload, conditions, compiled, self._budget)
        if keeps_graph and not compiled.extra_flops:
            retained = held | {workload.graph.buffer_of[value] for value in compiled.plan.kept}
            if workload.planner(conditions._replace(held=retained)).plain.peak <= self._budget:
                compiled = CompiledPlan(workload.graph, compiled.plan, drop=False)
        if compiled is not state.compiled or not is_first:
            state.conditions, state.compiled, state.readings = conditions, compiled, recorded.follow(compiled.native)


def _from_here(
    recorded: "_C.Pass", workload: Workload, conditions: Conditions, compiled: CompiledPlan, budget: int
) -> CompiledPlan:
    present = workload.present(recorded)
    if compiled.plan.kept <= present:
        return compiled
    return CompiledPlan(workload.graph, workload.planner(conditions).restart(compiled.plan, budget, present))


@dataclasses.dataclass(frozen=True)
class _Inputs:
    kind: Hashable
    dimensions: tuple[int, ...]
    size: int

    @staticmethod
    def of(model: torch.nn.Module, tensors: Sequence[torch.Tensor], device: torch.device) -> "_Inputs":
        tensors = [tensor for tensor in tensors if not tensor.is_nested]
        kind = model.training, torch.is_autocast_enabled(device.type), device, *((t.dim(), t.dtype) for t in tensors)
        return _Inputs(kind, tuple(n for t in tensors for n in t.shape), sum(t.numel() for t in tensors))

    def covers(self, other: "_Inputs") -> bool:
        return self.kind == other.kind and all(a >= b for a, b in zip(self.dimensions, other.dimensions, strict=True))


def _device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


def _give_storage(tensors: Sequence[torch.Tensor]) -> None:
    """Weights that are still lazy would otherwise be born inside the pass, and count against its budget."""
    for tensor in _nested.dense_tensors([tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]):
        if _C.is_lazy(tensor) and not _C.is_offloaded(tensor):
            _C.materialize(tensor)


def _missing_gradients(parameters: Sequence[torch.nn.Parameter]) -> Missing:
    return frozenset(
        (index, 0 if torch.nn.parameter.is_lazy(weight) else sum(t.nbytes for t in _nested.dense_tensors(weight)))
        for index, weight in enumerate(parameters)
        if weight.requires_grad and weight.grad is None
    )


def _tensors_in(output: Any) -> Iterator[torch.Tensor]:
    if dataclasses.is_dataclass(output):
        output = [getattr(output, field.name) for field in dataclasses.fields(output)]
    return (leaf for leaf in _nested.leaves(output) if isinstance(leaf, torch.Tensor))
