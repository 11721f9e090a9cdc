"""Cutting the recorded operators into a chain of stages."""

import bisect
import itertools
import statistics
from typing import NamedTuple

from torch_memkit.step._graph import Graph

# The solver's time grows with the cube of this, and its rounding error with the number itself.
MOST_STAGES = 64
# A buffer in use for more than this part of the pass is an input of all stages: a mask, positions, an encoder's output.
_SHARED_SPAN = 1 / 4
_LONGEST_STAGE = 1 / 8


class Stage(NamedTuple):
    start: int
    end: int
    inputs: frozenset[int]
    outputs: frozenset[int]
    nodes: list[int]


def cut(graph: Graph) -> tuple[list[Stage], frozenset[int]]:
    """The stages, and the values that they all share."""
    count = len(graph.forward)
    last_use = _last_uses(graph)
    buffer_end: dict[int, int] = {}
    for value, last in last_use.items():
        buffer_end[graph.buffer_of[value]] = max(last, buffer_end.get(graph.buffer_of[value], 0))
    shared = {buffer for buffer, end in buffer_end.items() if end - graph.buffers[buffer].born > count * _SHARED_SPAN}
    crossing: list[list[int]] = [[] for _ in range(count + 1)]
    for value, last in last_use.items():
        if graph.buffer_of[value] not in shared:
            for position in range(graph.producer[value] + 1, last + 1):
                crossing[position].append(value)

    bounds = _bounds(graph, crossing)
    stage_nodes: list[list[int]] = [[] for _ in bounds[1:]]
    for index, node in enumerate(graph.nodes):
        stage_nodes[min(bisect.bisect(bounds, node.position), len(stage_nodes)) - 1].append(index)
    stages = [
        Stage(start, end, frozenset(crossing[start]) & graph.final, frozenset(crossing[end]) & graph.final, nodes)
        for (start, end), nodes in zip(itertools.pairwise(bounds), stage_nodes, strict=True)
    ]
    return stages, frozenset(value for value in last_use if graph.buffer_of[value] in shared) & graph.final


def _last_uses(graph: Graph) -> dict[int, int]:
    """For each value that the backward pass could ever want, the last forward position that depends on it."""
    last_use: dict[int, int] = {}
    for node in reversed(graph.nodes):
        last_use.update(dict.fromkeys(node.needs, node.position))
    for position in reversed(range(len(graph.forward))):
        op = graph.ops.get(position)
        if op is not None and any(value in last_use for value in op.makes):
            last_use.update({value: max(position, last_use.get(value, 0)) for value in op.reads})
    return last_use


def _bounds(graph: Graph, crossing: list[list[int]]) -> list[int]:
    count = len(graph.forward)
    width = {
        position: graph.bytes(crossing[position])
        for position in range(1, count)
        # Only right after something is made, and where a checkpoint would not be overwritten.
        if position - 1 in graph.ops and graph.final >= set(crossing[position])
    }
    forced = {0, count, *(position for position in graph.barriers if position < count)}
    single = {position for position in width if len(crossing[position]) == 1}
    # The chain holds a stage's input through its backward, which is a waste if that is large and unread, as logits are.
    usual = statistics.median(width[position] for position in single) if single else 0
    needed = {value for node in graph.nodes for value in node.needs}
    bounds = sorted(forced | {p for p in single if width[p] <= 2 * usual or crossing[p][0] in needed})
    # Where several tensors always flow side by side, long stretches are split at their narrowest point.
    index = 0
    while index + 1 < len(bounds):
        start, end = bounds[index], bounds[index + 1]
        quarter = (end - start) // 4
        middle = [position for position in range(start + quarter + 1, end - quarter) if position in width]
        if end - start > max(count * _LONGEST_STAGE, 32) and middle:
            bounds.insert(index + 1, min(middle, key=width.__getitem__))
        else:
            index += 1
    made = [0, *itertools.accumulate(graph.bytes(graph.ops[p].makes) if p in graph.ops else 0 for p in range(count))]
    while len(bounds) > MOST_STAGES + 1:
        # The cut that is worth least is a wide one between two small stages.
        worth = {
            index: (made[bounds[index + 1]] - made[bounds[index - 1]]) ** 2 / (width[position] + 1)
            for index, position in enumerate(bounds)
            if position not in forced
        }
        if not worth:
            break
        doomed: set[int] = set()
        for index in sorted(worth, key=worth.__getitem__)[: max((len(bounds) - MOST_STAGES - 1) // 2, 1)]:
            if doomed.isdisjoint((index - 1, index + 1)):
                doomed.add(index)
        bounds = [position for index, position in enumerate(bounds) if index not in doomed]
    return bounds
