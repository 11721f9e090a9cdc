"""Storage lifetimes as plain data, and the one simulator of their peak.

A storage is born in the first step that uses it and dies after the last. The checkpoint planner, the scheduler and
the replayer all describe their work this way.
"""

import itertools
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

Order = Sequence[int]


class Step(NamedTuple):
    uses: tuple[int, ...]  # The storages that it makes, reads or writes.
    workspace: int = 0  # Bytes that it needs only while it runs.


@dataclass(frozen=True)
class Lifetimes:
    sizes: Sequence[int]  # Of each storage, in bytes. One that is there from the start costs nothing, and has 0.
    steps: Sequence[Step]
    outputs: Set[int] = frozenset()  # The storages that outlive the last step.

    def spans(self, order: Order | None = None) -> dict[int, tuple[int, int]]:
        """For each storage in use, the first and last position in `order` at which it is live."""
        steps = self._in(order)
        first: dict[int, int] = {}
        last: dict[int, int] = {}
        for position, step in enumerate(steps):
            for storage in step.uses:
                first.setdefault(storage, position)
                last[storage] = position
        end = len(steps) - 1
        return {storage: (born, end if storage in self.outputs else last[storage]) for storage, born in first.items()}

    def profile(self, order: Order | None = None) -> list[int]:
        """The bytes that are live during each step of `order`, which is by default the order of `steps`."""
        steps = self._in(order)
        changes = [0] * (len(steps) + 1)
        for storage, (born, last) in self.spans(order).items():
            changes[born] += self.sizes[storage]
            changes[last + 1] -= self.sizes[storage]
        return [live + step.workspace for live, step in zip(itertools.accumulate(changes), steps, strict=False)]

    def peak(self, order: Order | None = None) -> int:
        return max(self.profile(order), default=0)

    def _in(self, order: Order | None) -> Sequence[Step]:
        return self.steps if order is None else [self.steps[index] for index in order]
