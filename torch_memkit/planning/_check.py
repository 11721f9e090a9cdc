"""Checking a plan by carrying it out on paper. This shares no code with the planner, nor with its simulator."""

import bisect
import collections
from collections.abc import Iterator, Set

from torch_memkit.step._graph import Graph, Problem, Schedule


def check(problem: Problem, schedule: Schedule, kept: Set[int], budget: int | None, *, forward: bool = True) -> None:
    """Raises unless the schedule can be carried out within the budget. Without `forward`, that pass is over."""
    fault = next(_faults(problem.graph, schedule, kept), None)
    if fault is None and budget is not None and (most := peak(problem, schedule, kept, forward=forward)) > budget:
        fault = f"takes {most} bytes, over its budget of {budget}"
    if fault is not None:
        raise AssertionError(f"torch-memkit made a checkpoint plan that {fault}. Please report this.")


def peak(problem: Problem, schedule: Schedule, kept: Set[int], *, forward: bool = True) -> int:
    """Goes from the end to the start, so a storage is live from when it is first seen until it is made."""
    graph = problem.graph
    wanted: set[int] = set()  # Values.
    # Of the forward pass's buffers, those that are needed as they are.
    original = {*problem.held, *graph.permanent}
    first_made: dict[int, int] = {}
    for place, entry in enumerate(schedule):
        for value in graph.ops[entry].makes if entry >= 0 else ():
            first_made.setdefault(value, place)
    most, around, remade = 0, 0, 0
    original_bytes = sum(graph.buffers[buffer].size for buffer in original)
    for place, entry in reversed(list(enumerate(schedule))):
        op = graph.ops[entry] if entry >= 0 else None
        fixed = set(() if op else graph.nodes[~entry].fixed)
        made = set(op.makes if op else ())
        for value in graph.reads(entry):
            if first_made.get(value, place) >= place and value in kept:
                fixed.add(graph.buffer_of[value])
            else:
                made.add(value)
        original_bytes += sum(graph.buffers[buffer].size for buffer in fixed - original)
        original |= fixed
        remade += graph.bytes(made - wanted)
        wanted |= made
        if op is None:
            most, around = max(most, original_bytes + remade + problem.running[~entry]), problem.waiting[~entry]
            continue
        # What it overwrites and what it leaves there are one storage.
        most = max(most, original_bytes + remade - graph.bytes(op.overwrites) + op.workspace + around)
        remade -= graph.bytes(op.makes)
        wanted -= set(op.makes)
    return max(most, _forward_peak(graph, original)) if forward else most


def _forward_peak(graph: Graph, outliving: Set[int]) -> int:
    changes: collections.Counter[int] = collections.Counter()
    for index, buffer in enumerate(graph.buffers):
        changes[buffer.born] += buffer.size
        if index not in outliving:
            changes[max(buffer.released, buffer.born + 1)] -= buffer.size
    most = live = 0
    for position, step in enumerate(graph.forward):
        live += changes[position]
        most = max(most, live + step.workspace)
    return most


def _faults(graph: Graph, schedule: Schedule, kept: Set[int]) -> Iterator[str]:
    yield from (f"keeps value {value}, which is overwritten" for value in kept if value not in graph.final)
    if [~entry for entry in schedule if entry < 0] != list(range(len(graph.nodes))):
        yield "does not run each node once, in order"
    have, waiting = set(kept), []
    for entry in schedule:
        yield from (f"reads value {value}, which is not there" for value in graph.reads(entry) if value not in have)
        if entry >= 0:
            have -= set(graph.ops[entry].overwrites.values())
            have |= set(graph.ops[entry].makes)
            waiting.append(graph.ops[entry])
            continue
        node = graph.nodes[~entry]
        section = bisect.bisect(graph.barriers, node.position)
        if waiting and not node.slots:
            yield f"runs {waiting[0].name} where autograd asks for nothing"
        for op in waiting:
            if op.verb == "run" and bisect.bisect(graph.barriers, op.position) != section:
                yield f"runs {op.name} while its weights are freed"
        waiting = []
