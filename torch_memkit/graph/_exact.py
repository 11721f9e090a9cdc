"""The best order of a small graph: a search for the path with the lowest peak through the sets of finished steps."""

import heapq

from torch_memkit._lifetimes import Lifetimes, Order
from torch_memkit.graph._problem import Precedence

_LARGEST_GRAPH = 128
# Every move of any graph of 16 steps. Larger graphs finish too unless many of their steps are independent.
_MOVES = 16 * 2**15


def floor(memory: Lifetimes) -> int:
    """No order has a lower peak: each step needs its own storages, and the outputs are all live at the end."""
    steps = (sum(memory.sizes[storage] for storage in set(step.uses)) + step.workspace for step in memory.steps)
    used = {storage for step in memory.steps for storage in step.uses}
    return max(max(steps, default=0), sum(memory.sizes[storage] for storage in used if storage in memory.outputs))


def search(memory: Lifetimes, precedence: Precedence, to_beat: int, budget: int = _MOVES) -> Order | None:
    """The optimal order if its peak is below `to_beat`. None if it is not, and after `budget` moves."""
    count = len(memory.steps)
    if count > _LARGEST_GRAPH or (lowest := floor(memory)) >= to_beat:
        return None
    # Sets of steps are bit masks.
    needs = [sum(1 << other for other in earlier) for earlier in precedence.before]
    users = [0] * len(memory.sizes)
    for step, (uses, _) in enumerate(memory.steps):
        for storage in uses:
            users[storage] |= 1 << step
    storages = [
        [(memory.sizes[s], users[s], s not in memory.outputs) for s in set(step.uses) if memory.sizes[s]]
        for step in memory.steps
    ]
    best = {0: (lowest, -1)}  # For each set, the lowest peak on the way to it and the step that came last.
    # Among equal peaks the longest order goes first, so that a search that can succeed ends soon.
    queue = [(lowest, count, 0, 0, [step for step in range(count) if not needs[step]])]
    while queue and budget >= 0:
        peak, left, done, live, ready = heapq.heappop(queue)
        if not left:
            return _path(best, done)
        if peak > best[done][0]:
            continue
        moves = []
        for step in ready:
            budget -= 1
            then = done | 1 << step
            made = freed = 0
            for size, wanted_by, dies in storages[step]:
                made += 0 if wanted_by & done else size
                freed += size if dies and wanted_by & then == wanted_by else 0
            height = max(peak, live + made + memory.steps[step].workspace)
            moves.append((step, then, height, live + made - freed))
            if height == peak and freed >= made:
                # It raises nothing now and lowers everything later, so no order gains by putting it off.
                del moves[:-1]
                break
        for step, then, height, live_then in moves:
            if height < (best[then][0] if then in best else to_beat):
                best[then] = height, step
                woken = [later for later in precedence.after[step] if needs[later] & then == needs[later]]
                heapq.heappush(queue, (height, left - 1, then, live_then, woken + [s for s in ready if s != step]))
    return None


def _path(best: dict[int, tuple[int, int]], done: int) -> Order:
    order = []
    while done:
        order.append(best[done][1])
        done ^= 1 << order[-1]
    return order[::-1]
