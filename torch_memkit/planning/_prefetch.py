"""Starting each fetch of an offloaded value early, where the budget has room for it."""

from torch_memkit.step._graph import Problem, Schedule

# Nodes that ask for a tensor. So many can run while a copy is on its way.
_FURTHEST = 4


def prefetch(problem: Problem, schedule: Schedule, budget: int) -> Schedule:
    graph = problem.graph
    if not graph.offloaded:
        return schedule
    result: Schedule = []
    live: list[int] = []  # For each entry of the result.
    for entry, nbytes in zip(schedule, problem.backward_profile(schedule), strict=True):
        place = len(result)
        if entry >= 0 and graph.ops[entry].verb == "fetch":
            size = graph.bytes(graph.ops[entry].makes)
            place = _earliest(problem, result, live, entry, budget - size)
            live[place:] = [before + size for before in live[place:]]
        result.insert(place, entry)
        live.insert(place, live[place] if place < len(live) else nbytes)
    return result


def _earliest(problem: Problem, before: Schedule, live: list[int], fetch: int, limit: int) -> int:
    """Always just before a node that asks for a tensor, since nothing can be started at any other."""
    graph = problem.graph
    involved = {*graph.ops[fetch].reads, *graph.ops[fetch].makes}
    earliest, passed = len(before), 0
    for place in reversed(range(len(before))):
        entry = before[place]
        touches = (*graph.reads(entry), *(graph.ops[entry].makes if entry >= 0 else ()))
        if passed == _FURTHEST or live[place] > limit or not involved.isdisjoint(touches):
            break
        if entry < 0 and graph.nodes[~entry].slots:
            earliest, passed = place, passed + 1
    return earliest
