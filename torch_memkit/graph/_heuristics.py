"""Orders that take near-linear time. None wins on every graph."""

import heapq
from collections.abc import Callable, Iterable, Iterator

from torch_memkit._lifetimes import Lifetimes, Order
from torch_memkit.graph._frontier import Frontier
from torch_memkit.graph._problem import Precedence

# Bounds on one trial of `_try_to_free`, which keep the whole pass linear.
_TRIAL_STEPS = 16
_TRIAL_EDGES = 64


def heuristic_orders(memory: Lifetimes, precedence: Precedence) -> Iterator[Order]:
    """Those that stay closest to the traced order come first."""
    traced = range(len(memory.steps))
    yield hoist(Frontier(memory, precedence), traced)
    yield hoist(Frontier(memory, precedence), traced, look_ahead=True)
    yield greedy(Frontier(memory, precedence))
    for rank in (traced, _depths(precedence), _by_freed_size(Frontier(memory, precedence))):
        order = depth_first(precedence, rank.__getitem__)
        yield order
        yield hoist(Frontier(memory, precedence), order, look_ahead=True)


def hoist(frontier: Frontier, base: Order, *, look_ahead: bool = False) -> Order:
    """Keep the order `base`, but run a step as soon as it frees at least what it allocates.

    With `look_ahead`, the same goes for a few steps together, such as the `min` and the `max` of one tensor.
    """
    examined = 0
    for step in base:
        if not frontier.done[step]:
            _run_freeing(frontier, frontier.run(step), len(base))
        while look_ahead and examined < len(frontier.order):
            for storage in frontier.uses[frontier.order[examined]]:
                if 0 < frontier.users_left[storage] <= _TRIAL_STEPS and storage not in frontier.outputs:
                    _try_to_free(frontier, storage)
            examined += 1
    return frontier.order


def _run_freeing(frontier: Frontier, candidates: list[int], limit: int, *, trial: bool = False) -> int:
    """Run up to `limit` steps that do not grow memory, and return their growth. Leaves the rest in `candidates`."""
    heapq.heapify(candidates)
    total = 0
    while candidates and limit and not (trial and _is_wide(frontier, candidates[0])):
        step = heapq.heappop(candidates)
        if frontier.is_ready(step) and frontier.growth(step) <= 0:
            total += frontier.growth(step)
            limit -= 1
            for changed in frontier.run(step):
                heapq.heappush(candidates, changed)
    return total


def _try_to_free(frontier: Frontier, storage: int) -> None:
    """Run the storage's remaining users and what they wait for, if that ends with less memory live."""
    group = _remaining_work(frontier, storage)
    start, growth, changed = len(frontier.order), 0, []
    for step in group:
        growth += frontier.growth(step)
        changed += frontier.run(step)
    if growth + _run_freeing(frontier, changed, _TRIAL_STEPS, trial=True) < 0:
        _run_freeing(frontier, changed, len(frontier.done))
    else:
        frontier.rewind(start)


def _remaining_work(frontier: Frontier, storage: int) -> list[int]:
    """The steps that must run before the storage can die, in a valid order. Empty if they are too many."""
    group: set[int] = set()
    pending = frontier.users[storage][-_TRIAL_EDGES:]
    while pending:
        step = pending.pop()
        if frontier.done[step] or step in group:
            continue
        if len(group) == _TRIAL_STEPS or _is_wide(frontier, step):
            return []
        group.add(step)
        pending += frontier.precedence.before[step]
    return sorted(group)


def _is_wide(frontier: Frontier, step: int) -> bool:
    edges = frontier.precedence
    return len(edges.before[step]) + len(edges.after[step]) + len(frontier.uses[step]) > _TRIAL_EDGES


def greedy(frontier: Frontier) -> Order:
    """Always run the ready step that grows memory least."""
    ready = [(frontier.growth(step), step) for step in range(len(frontier.done)) if frontier.is_ready(step)]
    heapq.heapify(ready)
    while ready:
        _, step = heapq.heappop(ready)
        # A step's growth only falls, so its newest entry comes out first.
        if not frontier.done[step]:
            for changed in frontier.run(step):
                heapq.heappush(ready, (frontier.growth(changed), changed))
    return frontier.order


def depth_first(precedence: Precedence, rank: Callable[[int], int]) -> Order:
    """Run a step only when a final one needs it. Among final steps, and among a step's needs, low ranks go first."""

    def stacked(steps: Iterable[int]) -> list[tuple[int, bool]]:
        return [(step, False) for step in sorted(steps, key=rank)[::-1]]

    order = []
    seen = [False] * len(precedence.before)
    stack = stacked(step for step, later in enumerate(precedence.after) if not later)
    while stack:
        step, expanded = stack.pop()
        if expanded:
            order.append(step)
        elif not seen[step]:
            seen[step] = True
            stack += [(step, True), *stacked(precedence.before[step])]
    return order


def _depths(precedence: Precedence) -> list[int]:
    depths: list[int] = []
    for earlier in precedence.before:
        depths.append(1 + max((depths[step] for step in earlier), default=0))
    return depths


def _by_freed_size(frontier: Frontier) -> list[int]:
    """Ranks that put first the branch that gives back most of what it needs, which is the best order for a tree."""
    kept: list[int] = []
    ranks: list[int] = []
    for step, earlier in enumerate(frontier.precedence.before):
        held = need = 0
        for branch in sorted(earlier, key=ranks.__getitem__):
            need = max(need, held + kept[branch] - ranks[branch])
            held += kept[branch]
        made = sum(frontier.sizes[storage] for storage in frontier.uses[step] if frontier.users[storage][0] == step)
        # A step that makes nothing is a view or works in place, and passes on what it was given.
        kept.append(made or sum(frontier.sizes[storage] for storage in frontier.uses[step]))
        ranks.append(kept[step] - max(need, held + made, kept[step]))
    return ranks
