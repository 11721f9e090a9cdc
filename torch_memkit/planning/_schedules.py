"""Writing and trimming schedules."""

from collections.abc import Iterable, Set

from torch_memkit.step._graph import Graph, Schedule


class Writer:
    """Writes a schedule from what is wanted, adding the operators that it takes to make that."""

    def __init__(self, graph: Graph, available: Iterable[int]) -> None:
        self.graph = graph
        self.available = set(available)
        self.schedule: Schedule = []
        self._pending: list[int] = []

    def make(self, values: Iterable[int]) -> None:
        graph, needed = self.graph, set()
        open_values = list(values)
        while open_values:
            value = open_values.pop()
            if value in self.available:
                continue
            twin = graph.offloaded.get(value)
            entry = graph.fetcher[twin] if twin is not None and twin in self.available else graph.producer[value]
            if entry not in needed:
                needed.add(entry)
                open_values += graph.ops[entry].reads
        for entry in sorted(needed, key=lambda entry: graph.ops[entry].position):
            self._append(entry)

    def add(self, entry: int) -> None:
        self.make(self.graph.reads(entry))
        if entry >= 0:
            return self._append(entry)
        # Operators can only run when autograd asks for a tensor.
        if self.graph.nodes[~entry].slots:
            self.schedule += self.finish_ops()
        self.schedule.append(entry)

    def finish_ops(self) -> list[int]:
        pending, self._pending = self._pending, []
        return pending

    def _append(self, entry: int) -> None:
        op = self.graph.ops[entry]
        self.available.difference_update(op.overwrites.values())
        self.available.update(op.makes)
        self._pending.append(entry)


def all_nodes(graph: Graph) -> Schedule:
    return [~index for index in range(len(graph.nodes))]


def trim(graph: Graph, schedule: Schedule) -> tuple[Schedule, frozenset[int]]:
    """The schedule without operators whose results nothing reads, and the values that it must start with."""
    wanted: set[int] = set()
    trimmed = []
    for entry in reversed(schedule):
        if entry >= 0:
            if wanted.isdisjoint(graph.ops[entry].makes):
                continue
            wanted.difference_update(graph.ops[entry].makes)
        wanted.update(graph.reads(entry))
        trimmed.append(entry)
    return trimmed[::-1], frozenset(wanted)


def from_nothing(graph: Graph, schedule: Schedule, available: Set[int]) -> Schedule:
    """The schedule for a forward pass that did not keep what it starts with.

    All of that is made at once, as the forward pass would have. Across barriers it is made only when it is needed.
    """
    writer = Writer(graph, available)
    if not graph.barriers:
        writer.make(trim(graph, schedule)[1])
    for entry in schedule:
        writer.add(entry)
    return trim(graph, writer.schedule)[0]


def drops(graph: Graph, schedule: Schedule) -> list[list[int]]:
    """For each entry, the values that nothing reads again before they are next made."""
    wanted: set[int] = set()
    rows = []
    for entry in reversed(schedule):
        makes = graph.ops[entry].makes if entry >= 0 else ()
        rows.append([value for value in {*graph.reads(entry), *makes} if value not in wanted])
        wanted.difference_update(makes)
        wanted.update(graph.reads(entry))
    return rows[::-1]
