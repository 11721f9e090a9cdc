"""The cheapest schedule that can be found within a budget. Pure: a problem in, a checked plan out."""

import functools
import math
from collections.abc import Set
from typing import NamedTuple

from torch_memkit.planning._chain import Chain
from torch_memkit.planning._check import check
from torch_memkit.planning._prefetch import prefetch
from torch_memkit.planning._refine import refine
from torch_memkit.planning._schedules import all_nodes, from_nothing, trim
from torch_memkit.step._graph import Problem, Schedule

# Budgets are rounded down to a ladder whose rungs are this far apart.
_RUNG = 1.01


class Plan(NamedTuple):
    schedule: Schedule
    kept: frozenset[int]
    peak: int
    solved: Schedule  # Before refining, which may have used up the room that starting from nothing takes.


class Planner:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.plain = self._plan_of(all_nodes(problem.graph))

    @property
    def smallest_budget(self) -> int:
        return min(self.tightest.peak, self.plain.peak)

    def plan(self, budget: int) -> Plan | None:
        """A lower budget never gives a higher peak: a rung's plan is used only if the rung below could not hold it."""
        plan = self._best(budget)
        if plan is not None:
            check(self.problem, plan.schedule, plan.kept, budget)
        return plan

    def _best(self, budget: int) -> Plan | None:
        if self.plain.peak <= budget:
            return self.plain
        floor = self.tightest.peak
        if floor > budget:
            return None
        rungs = [min(int(floor * _RUNG**step), budget) for step in range(int(math.log(budget / floor, _RUNG)) + 1)]
        while len(rungs) > 1:
            plan = self._attempt(rungs.pop())
            if plan.peak > rungs[-1]:
                return plan
        return self._refined(self.tightest.solved, floor)

    def restart(self, plan: Plan, budget: int, present: Set[int]) -> Plan:
        """A plan for the backward pass alone, when the forward pass did not keep all that `plan` starts with."""
        problem, graph = self.problem, self.problem.graph
        for schedule in (plan.schedule, plan.solved, None):
            cold = self._from_nothing(self.tightest.solved if schedule is None else schedule, present)
            if max(problem.backward_profile(cold)) <= budget:
                break
        refined = self._plan_of(refine(problem, cold, budget, present), cold)
        assert refined.kept <= present & graph.final
        peak = max(problem.backward_profile(refined.schedule))
        # The forward pass is over, so if even the tightest schedule does not fit, it runs all the same.
        check(problem, refined.schedule, refined.kept, max(budget, *problem.backward_profile(cold)), forward=False)
        return refined._replace(peak=peak)

    def _from_nothing(self, schedule: Schedule, present: Set[int]) -> Schedule:
        graph = self.problem.graph
        return from_nothing(graph, schedule, {v for v in present if graph.buffer_of[v] in self.problem.held})

    @functools.cached_property
    def _chain(self) -> Chain:
        return Chain(self.problem)

    @functools.cached_property
    def tightest(self) -> Plan:
        """The solver's plan for the least memory, before refining."""
        low, high = 0, max(self.plain.peak, 1)
        while not self._chain.fits(high):
            low, high = high, 2 * high
        while high - low > max(high // 200, 1):
            middle = (low + high) // 2
            low, high = (low, middle) if self._chain.fits(middle) else (middle, high)
        schedule = self._chain.solve(high)
        assert schedule is not None
        plan = self._plan_of(schedule)
        cold = self._from_nothing(schedule, self.problem.graph.final)
        return plan._replace(peak=max(plan.peak, *self.problem.backward_profile(cold)))

    def _attempt(self, budget: int) -> Plan:
        # The chain is a model. Where the simulator finds more than it did, it is asked again for less.
        asked = budget
        while asked > 0 and (schedule := self._chain.solve(asked)) is not None:
            excess = self.problem.lifetimes(schedule).peak() - budget
            if excess <= 0:
                return self._refined(schedule, budget)
            asked -= max(excess, budget // 100)
        return self._refined(self.tightest.solved, budget)

    def _refined(self, schedule: Schedule, budget: int) -> Plan:
        return self._plan_of(prefetch(self.problem, refine(self.problem, schedule, budget), budget), schedule)

    def _plan_of(self, schedule: Schedule, solved: Schedule | None = None) -> Plan:
        schedule, kept = trim(self.problem.graph, schedule)
        return Plan(schedule, kept, self.problem.lifetimes(schedule).peak(), solved or schedule)
