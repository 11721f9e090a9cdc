"""One forward and backward pass as plain data, and the storage lifetimes that a schedule gives it.

A value is the contents of a buffer between two writes. Only values that can be made again appear in reads and needs.
The others are fixed: they count as memory, and no plan can change that.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch_memkit._lifetimes import Lifetimes, Step

# The backward pass: operators to run again, between `~index` for each node in turn.
Schedule = list[int]


class Op(NamedTuple):
    name: str
    position: float  # In the forward pass.
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    overwrites: Mapping[int, int]  # For a value that it makes in place, the one that was there.
    workspace: int
    flops: int
    cost: int
    verb: Literal["run", "offload", "fetch"] = "run"


class Node(NamedTuple):
    """A step of the backward pass. The first stands for the loss, which may be computed outside the model."""

    position: int  # Of the forward operator that it differentiates.
    needs: tuple[int, ...] = ()
    fixed: tuple[int, ...] = ()  # Buffers.
    slots: tuple[int, ...] = ()


class Buffer(NamedTuple):
    size: int
    born: int
    released: int  # The first position at which the program no longer held it.


@dataclass(frozen=True)
class Graph:
    buffers: Sequence[Buffer]
    buffer_of: Sequence[int]  # For each value.
    producer: Mapping[int, int]
    final: Set[int]  # Values that are never overwritten, and so can be kept.
    ops: Mapping[int, Op]
    forward: Sequence[Step]
    nodes: Sequence[Node]
    permanent: Set[int]  # Fixed buffers that recomputation starts from.
    barriers: Sequence[int]  # Positions before which weights were freed. No recomputation may span one.
    offloaded: Mapping[int, int]  # For a value that can be offloaded, its twin in pinned memory.
    fetcher: Mapping[int, int]  # For such a twin, the operator that brings the value back.
    hidden: Set[int]  # Values whose copies can run behind the operators.

    def size(self, value: int) -> int:
        return self.buffers[self.buffer_of[value]].size

    def bytes(self, values: Iterable[int]) -> int:
        return sum(map(self.size, values))

    def reads(self, entry: int) -> tuple[int, ...]:
        return self.nodes[~entry].needs if entry < 0 else self.ops[entry].reads

    def cost(self, schedule: Schedule) -> int:
        return sum(self.ops[entry].cost for entry in schedule if entry >= 0)


@dataclass(frozen=True)
class Problem:
    """A graph, and the memory around it that differs from step to step."""

    graph: Graph
    held: Set[int]  # Buffers that the program holds through the backward pass, such as the logits.
    waiting: Sequence[int]  # For each node, the gradients and other bytes that are live just before it.
    running: Sequence[int]  # The same at its peak.

    def lifetimes(self, schedule: Schedule) -> Lifetimes:
        """The forward pass, then the schedule. What the schedule reads without making it is kept from the forward."""
        sizes = [buffer.size for buffer in self.graph.buffers]
        steps = [*self.graph.forward, *self.steps(schedule, sizes, {})]
        return Lifetimes(sizes, steps, {*self.held, *self.graph.permanent})

    def backward_profile(self, schedule: Schedule) -> list[int]:
        return self.lifetimes(schedule).profile()[len(self.graph.forward) :]

    def steps(self, schedule: Schedule, sizes: list[int], remade: dict[int, int]) -> list[Step]:
        """Adds a storage to `sizes` for each value that is made again, and notes the latest in `remade`."""
        graph, steps = self.graph, []
        waiting, backgrounds = 0, []
        for entry in reversed(schedule):
            backgrounds.append(waiting := self.waiting[~entry] if entry < 0 else waiting)
        for entry, background in zip(schedule, reversed(backgrounds), strict=True):
            uses = [remade.get(value, graph.buffer_of[value]) for value in graph.reads(entry)]
            if entry < 0:
                steps.append(Step((*uses, *graph.nodes[~entry].fixed), self.running[~entry]))
                continue
            op = graph.ops[entry]
            for value in op.makes:
                if value in op.overwrites:
                    remade[value] = uses[op.reads.index(op.overwrites[value])]
                else:
                    remade[value] = len(sizes)
                    uses.append(len(sizes))
                    sizes.append(graph.size(value))
            steps.append(Step(tuple(uses), op.workspace + background))
        return steps
