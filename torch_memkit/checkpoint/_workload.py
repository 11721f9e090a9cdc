"""All that is known about passes with one list of operators and shapes: their graph, plans and measurements."""

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

import torch

from torch_memkit._native import _C
from torch_memkit._native.records import Action, ForwardAction, Reading, Stop, Verb
from torch_memkit._sizes import BudgetError, format_minimum, format_size
from torch_memkit.planning._planner import Plan, Planner
from torch_memkit.planning._schedules import drops
from torch_memkit.step._backward_memory import Backward, measure_backward
from torch_memkit.step._costs import Link
from torch_memkit.step._graph import Graph, Problem
from torch_memkit.step._recording import Recording

# For the scalars around a loss.
_SLACK = 256
_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm")
_SCALAR = 16
# A plan of its own would save a smaller pass more than planning costs, over the many steps of that size.
_SMALLEST_BORROWER = 0.5
# Gathered weights, those of the next layer, their gradients, and the buffers that carry them.
_COPIES_OF_FREED_WEIGHTS = 5
_CHECKPOINTS_ITSELF = (
    " Parts of the model checkpoint themselves, and cannot be planned: turn gradient_checkpointing off."
)

# The bytes of each parameter that has no gradient yet, by index.
Missing = frozenset[tuple[int, int]]


class Conditions(NamedTuple):
    held: frozenset[int]
    missing: Missing
    # For each node, the bytes beyond what measuring the nodes found: a guess, or a measurement.
    unknown: tuple[int, ...]


class CompiledPlan:
    """A plan as the extension carries it out."""

    def __init__(self, graph: Graph, plan: Plan, drop: bool = True) -> None:
        self.plan = plan
        self.extra_flops = sum(graph.ops[entry].flops for entry in plan.schedule if entry >= 0)
        self.stops: list[tuple[int, int]] = []  # For each, where its operators start in the schedule, and its node.
        original = {twin: value for value, twin in graph.offloaded.items()}
        stops: list[Stop] = []
        actions: list[Action] = []
        for index, (entry, dropped) in enumerate(zip(plan.schedule, drops(graph, plan.schedule), strict=True)):
            dropped = [value for value in dropped if drop and value not in original]
            if entry >= 0:
                op = graph.ops[entry]
                subject = entry if op.verb == "run" else op.reads[0] if op.verb == "offload" else op.makes[0]
                actions.append(Action(Verb[op.verb.upper()], subject, dropped))
            elif graph.nodes[~entry].slots:
                self.stops.append((index - len(actions), index))
                stops.append(Stop(actions, graph.nodes[~entry].slots, dropped))
                actions = []
        self.native = _C.Schedule(kept=[value for value in plan.kept if value not in original], stops=stops)


class Workload:
    def __init__(
        self,
        native: "_C.Pass",
        outputs: Sequence[torch.Tensor],
        indices: Mapping[int, int],
        device: torch.device,
        link: Link | None,
        has_pool: bool,
    ) -> None:
        recording = Recording(native, device, has_pool)
        self.left_to_pool = recording.left_to_pool
        self.device = device
        self.advice = _CHECKPOINTS_ITSELF if any(op.foreign_hooks for op in recording.ops) else ""  # If it is refused.
        self.budget = 0  # That of its latest plan.
        self.sizes, self.operators = native.sizes(), native.signature(sizes=False)
        self.may_lend = True  # Its plans, to passes that are a little smaller.
        heads = [op for op in recording.ops if op.pieces_workspace and op.name in _PRODUCTS]
        self.logits = [
            "whole, once, and then overwritten by their gradient" if op.pieces_held else "in pieces" for op in heads
        ]
        self.holds_logits = any(op.pieces_held for op in heads)
        self._backward = measure_backward(recording, outputs, indices, device)
        self.largest_sum = self._backward.largest_sum
        self.graph = recording.graph(self._backward.steps, link)
        self.tokens = recording.tokens()
        self.product_workspace = recording.product_workspace
        self._outputs = recording.outputs()
        # What is left of them once the program has taken the loss and dropped the rest, if there is a loss.
        has_loss = any(output.dim() == 0 and output.requires_grad for output in outputs)
        self.losses = frozenset(b for b in self._outputs if not has_loss or self.graph.buffers[b].size <= _SCALAR)
        self._seen_held: frozenset[int] | None = None
        self._unexplained = recording.unexplained + _SLACK
        fixed = {*self.graph.permanent, *(buffer for node in self.graph.nodes for buffer in node.fixed)}
        self._bytes_to_plan = sum(self.graph.buffers[buffer].size for buffer in fixed) + self._backward.measuring_peak
        self._bytes_to_plan += self._unexplained
        self._freed_weights = recording.largest_emptied_group()
        self._structure, self._elements = (
            [getattr(op, key) for op in recording.ops] for key in ("structure", "elements_read")
        )
        self._used_in_forward = [value.used_in_forward for value in recording.values]
        self._measured: dict[Missing, tuple[int, ...]] = {}
        self.planner = functools.lru_cache(4)(
            functools.partial(_planner, self.graph, self._backward, self._unexplained)
        )
        self._compiled: dict[tuple[Conditions, int], tuple[CompiledPlan, _C.ForwardPlan] | None] = {}

    def conditions(self, missing: Missing) -> Conditions:
        """The program is taken to hold what it has before, or at first all the outputs."""
        held = self._outputs if self._seen_held is None else self._seen_held
        return Conditions(held, missing, self._measured.get(missing) or self.guesses(missing))

    def expect(self, missing: Missing, budget: int | None, drops_outputs: bool) -> Conditions:
        """Counts on the program to keep just the loss, if that is its habit or the only way to fit."""
        conditions = self.conditions(missing)
        lean = conditions._replace(held=self.losses)
        if budget is None:
            return lean if self._seen_held is None else conditions
        can_be_lean = self._seen_held is None and self._bytes_to_plan <= budget
        if can_be_lean and (drops_outputs or not self.compiled_plan(conditions, budget)):
            return lean if self.compiled_plan(lean, budget) else conditions
        return conditions

    def smallest_budget(self, conditions: Conditions) -> int:
        return self.planner(conditions).smallest_budget

    def refusal(self, conditions: Conditions, budget: int) -> BudgetError:
        smallest = self.smallest_budget(conditions)
        lean = max(self.smallest_budget(conditions._replace(held=self.losses)), self._bytes_to_plan)
        message = (
            f"a budget of {format_size(budget)} is too small for this model and input: the smallest budget that "
            f"works is {format_minimum(smallest)}."
        )
        if lean < smallest:
            message += f" With all outputs but the loss dropped before backward(), it is {format_minimum(lean)}."
        if conditions.missing:
            message += " Gradients that do not exist yet count; zero_grad(set_to_none=False) keeps them out."
        return BudgetError.on(self.device, message + self.advice)

    def guesses(self, missing: Missing) -> tuple[int, ...]:
        sharded = _COPIES_OF_FREED_WEIGHTS * self._freed_weights + sum(size for _, size in missing)
        return tuple(guess + (sharded if self._freed_weights else 0) for guess in self._backward.guesses)

    def note_held(self, held: frozenset[int]) -> None:
        self._seen_held = held | (self._seen_held or frozenset())

    def compiled_plan(self, conditions: Conditions, budget: int) -> tuple[CompiledPlan, "_C.ForwardPlan"] | None:
        """The best plan and its part in the forward pass, or None if the budget is too small."""
        key = conditions, budget
        if key not in self._compiled:
            if len(self._compiled) >= 8:
                del self._compiled[next(iter(self._compiled))]
            plan = self.planner(conditions).plan(budget)
            self._compiled[key] = plan and (
                CompiledPlan(self.graph, plan),
                self._forward_plan(plan, conditions, budget),
            )
        return self._compiled[key]

    def cost(self, conditions: Conditions, budget: int) -> int:
        """About what a pass spends on recomputing, within a budget that works."""
        planner = self.planner(conditions)
        if budget == planner.smallest_budget < planner.plain.peak:  # This schedule is by far the longest to refine.
            return self.graph.cost(planner.tightest.schedule)
        found = self.compiled_plan(conditions, budget)
        assert found is not None
        return self.graph.cost(found[0].plan.schedule)

    def left_to_pool_by(self, plan: Plan) -> list[int]:
        """The buffers that the program holds and the plan does not count, so that the pass's meter must not either."""
        return sorted(self.left_to_pool - {self.graph.buffer_of[value] for value in plan.kept})

    def present(self, native: "_C.Pass") -> Set[int]:
        twins = self.graph.offloaded
        return {*native.resident_values(), *(twins[value] for value in native.offloaded_values() if value in twins)}

    def known_problem(self, conditions: Conditions) -> Problem:
        """Without the guesses, which are room left free and not memory expected."""
        unknown = self._measured.get(conditions.missing) or (0,) * len(self.graph.nodes)
        return _problem(self.graph, self._backward, self._unexplained, conditions._replace(unknown=unknown))

    def learn(
        self, conditions: Conditions, compiled: CompiledPlan, rows: Sequence[Reading], budget: int | None, is_kept: bool
    ) -> None:
        """Replaces guesses by what a backward pass measured, unless that is more than the budget can hold."""
        schedule, missing = compiled.plan.schedule, conditions.missing
        nothing = conditions._replace(unknown=(0,) * len(self.graph.nodes))
        expected = _problem(self.graph, self._backward, self._unexplained, nothing).backward_profile(schedule)
        guesses, before = self.guesses(missing), self._measured.get(missing)
        unknown, start, own_excess = list(before or guesses), 0, 0
        # Autocast's cached casts go before the loss's backward, and may hide its peak, which another plan would show.
        casts = {*self.graph.nodes[0].fixed} - self._outputs - {self.graph.buffer_of[v] for v in compiled.plan.kept}
        hidden = sum(self.graph.buffers[buffer].size for buffer in casts)
        for stop, since_the_last, own_peak in rows:
            first_op, node = compiled.stops[stop]
            excess = max(own_excess, since_the_last - max(expected[start:first_op], default=since_the_last), 0)
            for place in (place for place in range(start, first_op) if schedule[place] < 0):
                index = ~schedule[place]
                # One reading covers several nodes, and so only bounds each.
                bound = min(max(since_the_last - expected[place] + hidden * (index == 0), excess), guesses[index])
                measured = max(excess, bound)
                unknown[index] = max(measured, before[index]) if before else measured
            start, own_excess = node, own_peak - max(expected[first_op:node], default=own_peak)
        # Planning again takes as long as a step, which a little more room does not repay.
        planned = conditions.unknown
        if budget and is_kept and all(abs(a - b) <= budget // 200 for a, b in zip(unknown, planned, strict=True)):
            unknown = list(planned)
        if budget is None or self.compiled_plan(self.conditions(missing)._replace(unknown=tuple(unknown)), budget):
            self._measured[missing] = tuple(unknown)

    def can_lend(self, operators: int, sizes: Sequence[int]) -> bool:
        """Whether its plans are safe for a pass of those operators and sizes, and not much worse than its own."""
        is_safe = self.may_lend and operators == self.operators and all(map(operator.le, sizes, self.sizes))
        return is_safe and sum(sizes) >= _SMALLEST_BORROWER * sum(self.sizes)

    def is_measured(self, missing: Missing) -> bool:
        return missing in self._measured

    def _forward_plan(self, plan: Plan, conditions: Conditions, budget: int) -> "_C.ForwardPlan":
        actions = [
            ForwardAction(
                ForwardAction.KEEP * (used or value in plan.kept)
                | ForwardAction.OFFLOAD * (self.graph.offloaded.get(value) in plan.kept)
            )
            for value, used in enumerate(self._used_in_forward)
        ]
        profile = self.planner(conditions).problem.lifetimes(plan.schedule).profile()[: len(self._structure)]
        slack = [budget - live - _SLACK for live in profile]
        again = set(plan.schedule)
        runs_again = [position in again for position in range(len(profile))]
        leaving: list[list[int]] = [[] for _ in range(len(profile) + 1)]
        for index in self.left_to_pool_by(plan):
            leaving[self.graph.buffers[index].released].append(index)
        return _C.ForwardPlan(
            structure=self._structure,
            elements=self._elements,
            slack=slack,
            left_to_pool=leaving,
            runs_again=runs_again,
            actions=actions,
        )


def _problem(graph: Graph, backward: Backward, unexplained: int, conditions: Conditions) -> Problem:
    missing = {-1, *(index for index, _ in conditions.missing)}
    born = [sum(nbytes for index, nbytes in leaves if index in missing) for leaves in backward.leaves]
    around = [
        grown + unknown
        for grown, unknown in zip(itertools.accumulate(born, initial=unexplained), conditions.unknown, strict=False)
    ]
    waiting, running = (
        [a + b for a, b in zip(around, own, strict=True)] for own in (backward.waiting, backward.running)
    )
    return Problem(graph, conditions.held, waiting, running)


def _planner(graph: Graph, backward: Backward, unexplained: int, conditions: Conditions) -> Planner:
    return Planner(_problem(graph, backward, unexplained, conditions))
