"""All that is known about passes with one list of operators and shapes: their graph, routes and measurements."""

import functools
import itertools
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch

from torch_memkit import _native
from torch_memkit._sizes import format_minimum
from torch_memkit.checkpoint._graph import Graph, Problem
from torch_memkit.checkpoint._planner import Planner, Route
from torch_memkit.checkpoint._recording import Recording
from torch_memkit.checkpoint._rehearsal import rehearse
from torch_memkit.checkpoint._schedules import drops

# For the scalars around a loss.
_SLACK = 256
_SCALAR = 16
# Gathered weights, those of the next layer, their gradients, and the buffers that carry them.
_COPIES_OF_FREED_WEIGHTS = 5
_KEEP, _PARK = 1, 2
_VERBS = {"run": 0, "park": 1, "fetch": 2}

# The bytes of each parameter that has no gradient yet, by index.
Missing = frozenset[tuple[int, int]]


class Situation(NamedTuple):
    held: frozenset[int]
    missing: Missing
    unknown: tuple[int, ...]  # For each node, the bytes beyond what the rehearsal found: a guess, or a measurement.


class Course:
    """A route as the extension carries it out."""

    def __init__(self, graph: Graph, route: Route, drop: bool = True) -> None:
        self.route = route
        self.extra_flops = sum(graph.ops[entry].flops for entry in route.schedule if entry >= 0)
        self.stops: list[tuple[int, int]] = []  # For each, where its operators start in the schedule, and its node.
        original = {twin: value for value, twin in graph.parked.items()}
        stops, actions = [], []
        for index, (entry, dropped) in enumerate(zip(route.schedule, drops(graph, route.schedule), strict=True)):
            dropped = [value for value in dropped if drop and value not in original]
            if entry >= 0:
                op = graph.ops[entry]
                subject = entry if op.verb == "run" else op.reads[0] if op.verb == "park" else op.makes[0]
                actions.append((_VERBS[op.verb], subject, dropped))
            elif graph.nodes[~entry].tickets:
                self.stops.append((index - len(actions), index))
                stops.append((actions, graph.nodes[~entry].tickets, dropped))
                actions = []
        self.native = _native.extension().Schedule([value for value in route.kept if value not in original], stops)


class Workload:
    def __init__(
        self,
        native: Any,
        outputs: Sequence[torch.Tensor],
        indices: Mapping[int, int],
        device: torch.device,
        offload: bool,
    ) -> None:
        recording = Recording(native)
        self._backward = rehearse(recording, outputs, indices, device)
        self.graph = recording.graph(self._backward.steps, offload)
        self._outputs = recording.outputs()
        # What is left of them once the program has taken the loss and dropped the rest, if there is a loss.
        has_loss = any(output.dim() == 0 and output.requires_grad for output in outputs)
        self.losses = frozenset(b for b in self._outputs if not has_loss or self.graph.buffers[b].size <= _SCALAR)
        self._seen_held: frozenset[int] | None = None
        self._unexplained = recording.unexplained + _SLACK
        fixed = {*self.graph.permanent, *(buffer for node in self.graph.nodes for buffer in node.fixed)}
        self._bytes_to_plan = sum(self.graph.buffers[buffer].size for buffer in fixed) + self._backward.rehearsed
        self._bytes_to_plan += self._unexplained
        self._freed_weights = recording.largest_emptied_group()
        self._structure, self._elements = (
            [getattr(op, key) for op in recording.ops] for key in ("structure", "elements_read")
        )
        self._lent = [value.used_in_forward for value in recording.values]
        self._measured: dict[Missing, tuple[int, ...]] = {}
        self.planner = functools.lru_cache(4)(
            functools.partial(_planner, self.graph, self._backward, self._unexplained)
        )
        self._courses: dict[Situation, tuple[Course, Any] | None] = {}

    def situation(self, missing: Missing) -> Situation:
        """The program is taken to hold what it has before, or at first all the outputs."""
        held = self._outputs if self._seen_held is None else self._seen_held
        return Situation(held, missing, self._measured.get(missing) or self.guesses(missing))

    def expect(self, missing: Missing, budget: int, drops_outputs: bool) -> Situation:
        """Counts on the program to keep just the loss, if that is its habit or the only way to fit."""
        situation = self.situation(missing)
        lean = situation._replace(held=self.losses)
        can_be_lean = self._seen_held is None and self._bytes_to_plan <= budget
        if can_be_lean and (drops_outputs or not self.course(situation, budget)):
            return lean if self.course(lean, budget) else situation
        return situation

    def refusal(self, situation: Situation, budget: int) -> ValueError:
        smallest, lean = (self.planner(s).smallest_budget for s in (situation, situation._replace(held=self.losses)))
        lean = max(lean, self._bytes_to_plan)
        message = (
            f"a budget of {budget} bytes is too small for this model and input: the smallest budget that works is "
            f"{format_minimum(smallest)}."
        )
        if lean < smallest:
            message += f" With all outputs but the loss dropped before backward(), it is {format_minimum(lean)}."
        if situation.missing:
            message += " Gradients that do not exist yet count; zero_grad(set_to_none=False) keeps them out."
        return ValueError(message)

    def guesses(self, missing: Missing) -> tuple[int, ...]:
        sharded = _COPIES_OF_FREED_WEIGHTS * self._freed_weights + sum(size for _, size in missing)
        return tuple(guess + (sharded if self._freed_weights else 0) for guess in self._backward.guesses)

    def note_held(self, held: frozenset[int]) -> None:
        self._seen_held = held | (self._seen_held or frozenset())

    def course(self, situation: Situation, budget: int) -> tuple[Course, Any] | None:
        """The best course and the guide to it, or None if the budget is too small."""
        if situation not in self._courses:
            if len(self._courses) >= 8:
                del self._courses[next(iter(self._courses))]
            route = self.planner(situation).plan(budget)
            self._courses[situation] = route and (Course(self.graph, route), self._guide(route.kept))
        return self._courses[situation]

    def present(self, native: Any) -> Set[int]:
        in_memory, parked = native.present()
        return {*in_memory, *(self.graph.parked[value] for value in parked if value in self.graph.parked)}

    def known_problem(self, situation: Situation) -> Problem:
        """Without the guesses, which are room left free and not memory expected."""
        unknown = self._measured.get(situation.missing) or (0,) * len(self.graph.nodes)
        return _problem(self.graph, self._backward, self._unexplained, situation._replace(unknown=unknown))

    def learn(self, situation: Situation, course: Course, rows: Sequence[tuple[int, int, int]], budget: int) -> bool:
        """Replaces guesses by what a backward pass measured. False if that is more than the budget can hold."""
        schedule, missing = course.route.schedule, situation.missing
        nothing = situation._replace(unknown=(0,) * len(self.graph.nodes))
        expected = _problem(self.graph, self._backward, self._unexplained, nothing).backward_profile(schedule)
        guesses, before = self.guesses(missing), self._measured.get(missing)
        unknown, start, own_excess = list(before or guesses), 0, 0
        for stop, since_the_last, own_peak in rows:
            first_op, node = course.stops[stop]
            excess = max(own_excess, since_the_last - max(expected[start:first_op], default=since_the_last), 0)
            for place in (place for place in range(start, first_op) if schedule[place] < 0):
                index = ~schedule[place]
                # One reading covers several nodes, and so only bounds each.
                bound = min(max(since_the_last - expected[place], excess), guesses[index])
                measured = max(excess, bound)
                unknown[index] = max(measured, before[index]) if before else measured
            start, own_excess = node, own_peak - max(expected[first_op:node], default=own_peak)
        if self.course(self.situation(missing)._replace(unknown=tuple(unknown)), budget) is None:
            return False
        self._measured[missing] = tuple(unknown)
        return True

    def is_measured(self, missing: Missing) -> bool:
        return missing in self._measured

    def _guide(self, kept: Set[int]) -> Any:
        fates = [
            _KEEP * (lent or value in kept) | _PARK * (self.graph.parked.get(value) in kept)
            for value, lent in enumerate(self._lent)
        ]
        return _native.extension().Guide(self._structure, self._elements, fates)


def _problem(graph: Graph, backward: Any, unexplained: int, situation: Situation) -> Problem:
    missing = {-1, *(index for index, _ in situation.missing)}
    born = [sum(nbytes for index, nbytes in leaves if index in missing) for leaves in backward.leaves]
    around = [
        grown + unknown
        for grown, unknown in zip(itertools.accumulate(born, initial=unexplained), situation.unknown, strict=False)
    ]
    waiting, running = (
        [a + b for a, b in zip(around, own, strict=True)] for own in (backward.waiting, backward.running)
    )
    return Problem(graph, situation.held, waiting, running)


def _planner(graph: Graph, backward: Any, unexplained: int, situation: Situation) -> Planner:
    return Planner(_problem(graph, backward, unexplained, situation))
