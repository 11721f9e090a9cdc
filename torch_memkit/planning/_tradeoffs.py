"""Which values of one stage to keep, at each price of memory.

At a given price, the cheapest mix of keeping values and running operators again is a minimum cut: a needed value is
either paid for, or passes the need on to its operator, which is paid for and needs its own inputs.
"""

import collections
import functools
import math
from typing import NamedTuple

_MOST_SPLITS = 4
_SOURCE, _SINK = "source", "sink"


class Piece(NamedTuple):
    """Numbered from zero, so that the equal layers of a model are solved once."""

    sizes: tuple[int | None, ...]  # For each value; None if it cannot be kept.
    producers: tuple[int, ...]
    costs: tuple[int, ...]  # For each operator.
    reads: tuple[tuple[int, ...], ...]
    needs: tuple[int, ...]


class Choice(NamedTuple):
    kept: frozenset[int]
    size: int
    cost: int


@functools.lru_cache(256)
def tradeoffs(piece: Piece) -> list[frozenset[int]]:
    """Sets to keep along the lower convex hull of cost against size, from the largest to the smallest."""
    hull = [cheapest(piece, 0, 1), cheapest(piece, sum(piece.costs) + 1, 1)]
    gaps = [(hull[0], hull[1])]
    for _ in range(_MOST_SPLITS):
        wide, gaps = gaps, []
        for large, small in wide:
            slope = small.cost - large.cost, large.size - small.size
            if slope[1] > 0 and small.size < (between := cheapest(piece, *slope)).size < large.size:
                hull.append(between)
                gaps += [(large, between), (between, small)]
    return [choice.kept for choice in sorted(set(hull), key=lambda choice: (-choice.size, choice.cost))]


@functools.lru_cache(1024)
def cheapest(piece: Piece, cost: int, per_bytes: int) -> Choice:
    """The best choice when `per_bytes` bytes of memory are worth `cost`. Values are numbers, operators `~number`."""
    room: dict[object, dict[object, float]] = collections.defaultdict(lambda: collections.defaultdict(int))
    for value in piece.needs:
        room[_SOURCE][value] = math.inf
    for value, (size, producer) in enumerate(zip(piece.sizes, piece.producers, strict=True)):
        room[value][~producer] = math.inf if size is None else size * cost
    for op, reads in enumerate(piece.reads):
        room[~op].update(dict.fromkeys(reads, math.inf))
        room[~op][_SINK] = piece.costs[op] * per_bytes
    while _SINK in (came_from := _reach(room)):
        path, head = [], _SINK
        while head != _SOURCE:
            path.append((came_from[head], head))
            head = came_from[head]  # type: ignore[assignment]
        flow = min(room[tail][head] for tail, head in path)
        for tail, head in path:
            room[tail][head] -= flow
            room[head][tail] += flow
    kept = frozenset(v for v, producer in enumerate(piece.producers) if v in came_from and ~producer not in came_from)
    rerun = sum(op_cost for op, op_cost in enumerate(piece.costs) if ~op in came_from)
    return Choice(kept, sum(piece.sizes[value] or 0 for value in kept), rerun)


def _reach(room: dict[object, dict[object, float]]) -> dict[object, object]:
    came_from: dict[object, object] = {_SOURCE: None}
    queue: collections.deque[object] = collections.deque([_SOURCE])
    while queue and _SINK not in came_from:
        tail = queue.popleft()
        for head, left in room[tail].items():
            if left > 0 and head not in came_from:
                came_from[head] = tail
                queue.append(head)
    return came_from
