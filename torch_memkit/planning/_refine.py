"""Spending the memory that the solver's rounding and whole-stage choices leave over."""

import collections
from collections.abc import Set
from typing import NamedTuple

from torch_memkit.planning._profile import Profile
from torch_memkit.planning._schedules import trim
from torch_memkit.step._graph import Problem, Schedule

# A round takes time in proportion to the schedule, so a long one is left once a round has hardly shortened it.
_LONG_SCHEDULE, _LAST_ROUND = 2000, 0.99


class _Saving(NamedTuple):
    """An operator that need not run again, if earlier copies of its results are kept until then."""

    place: int  # In the schedule.
    cost: int
    extensions: list[tuple[int, int]]  # From which step, and how many bytes.


def refine(problem: Problem, schedule: Schedule, budget: int, present: Set[int] | None = None) -> Schedule:
    """Takes operators out for as long as the budget allows, those that save most for each byte first.

    With `present`, the forward pass is over, and has left just those values.
    """
    start = len(problem.graph.forward)

    def profile_of(entries: Schedule) -> list[int]:
        profile = problem.lifetimes(entries).profile()
        return profile if present is None else [-budget] * start + profile[start:]

    profile = profile_of(schedule)
    keepable = problem.graph.final if present is None else problem.graph.final & present
    limit = max(budget, *profile)
    while places := _affordable(problem, schedule, profile, budget, present):
        # Each was priced as if the others stayed, and a copy that one would keep may be made by another.
        while True:
            removed = set(places)
            shorter, kept = trim(problem.graph, [entry for place, entry in enumerate(schedule) if place not in removed])
            if kept <= keepable and max(profile := profile_of(shorter)) <= limit:
                break
            if not (places := places[: len(places) // 2]):
                return schedule
        if len(shorter) > _LAST_ROUND * len(schedule) and len(schedule) > _LONG_SCHEDULE:
            return shorter
        schedule = shorter
    return schedule


def _affordable(
    problem: Problem, schedule: Schedule, profile: list[int], budget: int, present: Set[int] | None
) -> list[int]:
    """The places of the operators to take out, the best first."""
    start, live, places = len(problem.graph.forward), Profile(profile), []
    savings = _savings(problem, schedule, problem.graph.final if present is None else present)
    for saving in sorted(savings, key=lambda s: -s.cost / (sum(size for _, size in s.extensions) + 1)):
        first, end = min(step for step, _ in saving.extensions), start + saving.place
        size = sum(size for _, size in saving.extensions)
        if size == 0 or live.peak(first, end) + size <= budget:
            places.append(saving.place)
            for step, nbytes in saving.extensions:
                live.add(step, end, nbytes)
    return places


def _savings(problem: Problem, schedule: Schedule, keepable: Set[int]) -> list[_Saving]:
    graph, start = problem.graph, len(problem.graph.forward)
    maker: dict[int, int] = {}
    free_from: dict[int, int] = {}  # The step after the latest use of each value's latest copy.
    earlier: dict[tuple[int, int], int | None] = {}
    readers: dict[int, set[int]] = collections.defaultdict(set)
    results: dict[int, set[int]] = collections.defaultdict(set)
    for index, entry in enumerate(schedule):
        for value in graph.reads(entry):
            if value in maker:
                readers[maker[value]].add(index)
                results[maker[value]].add(value)
            free_from[value] = start + index + 1
        for value in graph.ops[entry].makes if entry >= 0 else ():
            from_forward = graph.buffers[graph.buffer_of[value]].released if value in keepable else None
            earlier[index, value] = free_from.get(value, from_forward) if value in graph.final else None
            maker[value], free_from[value] = index, start + index + 1

    savings = []
    cost: dict[int, int] = collections.defaultdict(int)
    for index, entry in enumerate(schedule):
        if entry < 0:
            continue
        cost[index] += graph.ops[entry].cost
        if len(readers[index]) == 1:  # It goes when its one reader does.
            cost[min(readers[index])] += cost[index]
        extensions = [(step, graph.size(v)) for v in results[index] if (step := earlier[index, v]) is not None]
        if extensions and len(extensions) == len(results[index]):
            savings.append(_Saving(index, cost[index], extensions))
    return savings
