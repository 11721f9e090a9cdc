"""What a block recorded on one device, as plain data, and the sentences and rows that both views of it share."""

import dataclasses
import enum
import heapq
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch_memkit._sizes import format_size

NO_MODULE = "(no module)"


class Kind(enum.IntEnum):
    """In the order of `meter::Kind`."""

    WEIGHTS = 0
    GRADIENTS = 1
    ACTIVATIONS = 2
    OPTIMIZER_STATE = 3
    TEMPORARIES = 4

    @property
    def heading(self) -> str:
        return self.name.replace("_", " ").capitalize()


ByKind = Sequence[int]
Row = tuple[str, ByKind]


class Sample(NamedTuple):
    seconds: float
    level: int
    module: str
    phase: int  # As `meter::Phase`.
    by_kind: ByKind

    @property
    def place(self) -> str:
        phase = ("outside any module", "in the forward pass", "in the backward pass", "in the optimizer's step")
        return phase[self.phase] + (f" of {self.module}" if self.module else "")


@dataclasses.dataclass(frozen=True)
class Report:
    device: str
    seconds: float
    peak: Sample
    samples: Sequence[Sample]
    born: Sequence[Row]  # Live at the peak, and allocated in the block.
    older: Sequence[Row]  # Live at the peak, and from before it.
    notes: Sequence[str]

    @property
    def headline(self) -> str:
        peak = self.peak
        when = f", at {peak.seconds:.3f} s, {peak.place}" if peak.level else ""
        return f"Peak on {self.device}: {format_size(peak.level)} above the start{when}"

    def totals(self) -> list[Row]:
        born, older = (total(sizes for _, sizes in rows) for rows in (self.born, self.older))
        return [("Total", total([born, older])), ("  from before the block", older), ("  allocated in it", born)]

    def modules(self, most: int) -> list[Row]:
        """At most `most` rows, largest first. To fit, repeated blocks are summed, then small modules join parents."""
        rows = _summed(row for row in (*self.born, *self.older) if any(row[1]))
        unowned = [(NO_MODULE, rows.pop(""))] if "" in rows else []
        if len(rows) > (room := most - len(unowned)):
            rows = _folded(_without_indices(rows), room)
        titled = [(_title(name, rows), sizes) for name, sizes in rows.items()]
        return sorted(titled + unowned, key=lambda row: (-sum(row[1]), row[0]))


def total(parts: Iterable[ByKind]) -> list[int]:
    sums = [0] * len(Kind)
    for part in parts:
        for kind, size in enumerate(part):
            sums[kind] += size
    return sums


def cells(sizes: ByKind) -> list[str]:
    return [format_size(size) if size else "-" for size in (*sizes, sum(sizes))]


def printable(name: str) -> str:
    """With line breaks, terminal escapes and the like spelled out."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)


def _summed(rows: Iterable[Row]) -> dict[str, ByKind]:
    sums: dict[str, ByKind] = {}
    for name, sizes in rows:
        sums[name] = total([sums.get(name, ()), sizes])
    return sums


def _without_indices(rows: Mapping[str, ByKind]) -> dict[str, ByKind]:
    """`layers.3.mlp` becomes `layers.*.mlp`. A module with no children keeps its number, which is all its name."""
    paths = {tuple(name.split(".")): sizes for name, sizes in rows.items()}
    parents = {path[:end] for path in paths for end in range(len(path))}

    def pattern(path: tuple[str, ...]) -> str:
        return ".".join("*" if step.isdigit() and path[:end] in parents else step for end, step in enumerate(path, 1))

    return _summed((pattern(path), sizes) for path, sizes in paths.items())


def _folded(rows: Mapping[str, ByKind], most: int) -> dict[str, ByKind]:
    kept = dict(rows)

    def rank(name: str) -> tuple[bool, int, str]:
        """Outermost modules come last, because folding one loses its name."""
        return "." not in name, sum(kept[name]), name

    queue = sorted(map(rank, kept))
    while len(kept) > most:
        entry = heapq.heappop(queue)
        if (name := entry[-1]) in kept and rank(name) == entry:
            parent = name.rpartition(".")[0]
            kept[parent] = total([kept.get(parent, ()), kept.pop(name)])
            if parent:
                heapq.heappush(queue, rank(parent))
    return kept


def _title(name: str, names: Iterable[str]) -> str:
    if not name:
        return "(other modules)"
    return f"{name} (the rest)" if any(other.startswith(f"{name}.") for other in names) else name
