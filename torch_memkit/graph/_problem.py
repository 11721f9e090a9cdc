"""A scheduling problem as plain data. Steps are numbered in the traced order."""

from collections import defaultdict
from collections.abc import Hashable, Sequence, Set
from typing import NamedTuple


class Access(NamedTuple):
    """What limits the moves of one step. A resource is anything shared: memory, the generators, the outside world."""

    after: Set[int] = frozenset()  # Earlier steps that it needs.
    reads: Set[Hashable] = frozenset()
    writes: Set[Hashable] = frozenset()


class Precedence:
    """For each step, those that must run before it and after it. Linear in the size of the accesses."""

    def __init__(self, accesses: Sequence[Access]) -> None:
        self.before: list[list[int]] = []
        self.after: list[list[int]] = [[] for _ in accesses]
        writer: dict[Hashable, int] = {}
        readers: defaultdict[Hashable, list[int]] = defaultdict(list)
        for step, access in enumerate(accesses):
            earlier = {*access.after}
            earlier.update(writer[resource] for resource in (*access.reads, *access.writes) if resource in writer)
            for resource in access.writes:
                earlier.update(readers.pop(resource, ()))
                writer[resource] = step
            for resource in access.reads - access.writes:
                readers[resource].append(step)
            self.before.append(sorted(earlier))
            for other in earlier:
                self.after[other].append(step)
