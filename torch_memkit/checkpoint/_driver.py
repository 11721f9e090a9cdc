"""Running forward passes under a budget, and choosing the course of each backward pass.

The model's Python runs once for each call. A pass that has not been seen before keeps what fits, is planned when it
ends, and makes up for what it lacks by running operators again.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from torch_memkit import _native, _nested
from torch_memkit._sizes import format_size
from torch_memkit._warn import warn
from torch_memkit.checkpoint._rehearsal import searches_for_algorithms
from torch_memkit.checkpoint._workload import Course, Missing, Situation, Workload
from torch_memkit.streams import to_device

MOST_WORKLOADS = 256
_MOST_GUIDES = 4


@dataclasses.dataclass
class Outlook:
    """What one pass is doing."""

    workload: Workload
    situation: Situation
    planned: Course
    course: Course  # The planned one, unless the forward pass kept something else.
    readings: Any
    hoarded: bool  # Whether its forward pass kept all that fitted.
    held: frozenset[int] | None = None  # By the program, once the backward pass has begun.
    can_teach: bool = True


class Driver:
    def __init__(self, budget: int, offload: bool) -> None:
        self.budget, self._offload = budget, offload
        self.latest: Outlook | None = None
        self._workloads: collections.OrderedDict[int, tuple[_Inputs, Workload]] = collections.OrderedDict()
        self._warned = False

    def run(self, model: torch.nn.Module, call: Callable[[], Any], inputs: Any, trial: bool = False) -> Any:
        native, parameters = _native.extension(), list(model.parameters())
        tensors = [leaf for leaf in _nested.leaves(inputs) if isinstance(leaf, torch.Tensor)]
        device = _device_of([*parameters, *tensors])
        if device.type == "meta":
            return call()
        if native.is_capturing(device):  # Generators cannot be copied there, and a graph keeps its memory anyway.
            warn("auto_checkpoint does nothing during CUDA graph capture.")
            return call()
        _give_storage([*parameters, *model.buffers(), *tensors])
        self.learn()
        described, missing = _Inputs.of(model, tensors, device), _missing_gradients(parameters)
        recorded = native.Pass(device, self.budget, [] if trial else self._guides(described, missing), trial)
        with contextlib.closing(recorded):
            offload = self._offload and device.type != "cpu"
            if offload:
                recorded.set_movers(_mover(torch.device("cpu")), _mover(device))
            with torch.autograd.graph.saved_tensors_hooks(recorded.pack, native.Saved.unpack):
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
            self.latest = self._set_out(recorded, workload, self._expect(workload, missing), trial)
            self.latest.can_teach = not (is_new and searches_for_algorithms(device))
            recorded.on_backward(_Beginning(self.latest, self.budget, parameters))
        return output

    def learn(self) -> None:
        """From the latest backward pass, if it was the first of its kind or went over the budget."""
        outlook = self.latest
        if outlook is None or outlook.held is None or not outlook.can_teach:
            return
        outlook.can_teach = False
        rows, situation = outlook.readings.rows, outlook.situation._replace(held=outlook.held)
        peak = max((max(row[1:]) for row in rows), default=0)
        if self._warned or (outlook.workload.is_measured(situation.missing) and peak <= self.budget):
            return
        if not outlook.workload.learn(situation, outlook.course, rows, self.budget) and peak > self.budget:
            self._warned = True
            warn(
                f"auto_checkpoint measured a peak of {format_size(peak)}, over the budget of "
                f"{format_size(self.budget)}. Work outside the model, such as the loss, leaves too little room."
            )

    def _expect(self, workload: Workload, missing: Missing) -> Situation:
        latest = self.latest
        drops_outputs = latest is not None and latest.held is not None and latest.held <= latest.workload.losses
        return workload.expect(missing, self.budget, drops_outputs)

    def _set_out(self, recorded: Any, workload: Workload, situation: Situation, trial: bool) -> Outlook:
        found = workload.course(situation, self.budget)
        if found is None:
            raise workload.refusal(situation, self.budget)
        course = found[0] if trial else _from_here(recorded, workload, situation, found[0], self.budget)
        return Outlook(
            workload, situation, found[0], course, None if trial else recorded.follow(course.native), recorded.hoarded()
        )

    def _guides(self, inputs: "_Inputs", missing: Missing) -> list[Any]:
        """Of the latest passes with these very inputs, or else of those with the nearest larger ones."""
        known = [
            (other.size, workload) for other, workload in reversed(self._workloads.values()) if other.covers(inputs)
        ]
        nearest = min((size for size, _ in known), default=0)
        workloads = [workload for size, workload in known if size == nearest][:_MOST_GUIDES]
        return [found[1] for w in workloads if (found := w.course(self._expect(w, missing), self.budget))]


class _Beginning:
    """Checks, at the start of each backward pass, what the end of the forward pass had to assume."""

    def __init__(self, outlook: Outlook, budget: int, parameters: Sequence[torch.nn.Parameter]) -> None:
        self._outlook, self._budget, self._parameters = outlook, budget, parameters

    def __call__(self, recorded: Any, keeps_graph: bool) -> None:
        outlook, workload = self._outlook, self._outlook.workload
        situation, course = outlook.situation, outlook.course
        is_first, held = outlook.held is None, frozenset(recorded.held_by_program())
        outlook.held = held
        workload.note_held(held)
        # A gradient that was dropped since the forward pass began comes back without raising the peak.
        outlook.can_teach &= is_first and not keeps_graph and _missing_gradients(self._parameters) == situation.missing
        if not held <= situation.held:
            situation = situation._replace(held=held)
            found = workload.course(situation, self._budget)
            if found is None:
                raise workload.refusal(situation, self._budget)
            course = found[0]
        course = _from_here(recorded, workload, situation, course, self._budget)
        if keeps_graph and not course.extra_flops:
            retained = held | {workload.graph.buffer_of[value] for value in course.route.kept}
            if workload.planner(situation._replace(held=retained)).plain.peak <= self._budget:
                course = Course(workload.graph, course.route, drop=False)
        if course is not outlook.course or not is_first:
            outlook.situation, outlook.course, outlook.readings = situation, course, recorded.follow(course.native)


def _from_here(recorded: Any, workload: Workload, situation: Situation, course: Course, budget: int) -> Course:
    present = workload.present(recorded)
    if course.route.kept <= present:
        return course
    return Course(workload.graph, workload.planner(situation).restart(course.route, budget, present))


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
    native = _native.extension()
    for tensor in _nested.dense_tensors([tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]):
        if native.is_lazy(tensor) and not native.is_offloaded(tensor):
            native.materialize(tensor)


def _missing_gradients(parameters: Sequence[torch.nn.Parameter]) -> Missing:
    return frozenset(
        (index, 0 if torch.nn.parameter.is_lazy(weight) else sum(t.nbytes for t in _nested.dense_tensors(weight)))
        for index, weight in enumerate(parameters)
        if weight.requires_grad and weight.grad is None
    )


def _mover(device: torch.device) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda tensor: to_device(tensor, device, non_blocking=True)


def _tensors_in(output: Any) -> Iterator[torch.Tensor]:
    if dataclasses.is_dataclass(output):
        output = [getattr(output, field.name) for field in dataclasses.fields(output)]
    return (leaf for leaf in _nested.leaves(output) if isinstance(leaf, torch.Tensor))
