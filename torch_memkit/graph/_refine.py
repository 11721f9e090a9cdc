"""Lowering the peak of a large graph's order, by searching exactly in a window around it."""

from torch_memkit._lifetimes import Lifetimes, Order, Step
from torch_memkit.graph._exact import search
from torch_memkit.graph._problem import Access, Precedence

# Steps before and after the peak. The small window is cheap; the lopsided ones reach a far producer or consumer.
_WINDOWS = ((8, 8), (24, 8), (8, 24), (32, 32))
_MOVES = 10_000
_ROUNDS = 64
# A round reads the whole order, so a huge graph gets fewer.
_STEPS_READ = 1_000_000


def refine(memory: Lifetimes, precedence: Precedence, start: Order) -> Order:
    order = list(start)
    for _ in range(min(_ROUNDS, _STEPS_READ // len(order))):
        profile, spans = memory.profile(order), memory.spans(order)
        top = profile.index(max(profile))
        for before, after in _WINDOWS:
            window = range(max(top - before, 0), min(top + after, len(order)))
            steps = order[window.start : window.stop]
            part = _part(memory, steps, spans, window)
            better = search(part, _edges(precedence, steps), part.peak(), _MOVES)
            if better is not None:
                order[window.start : window.stop] = [steps[step - 1] for step in better[1:]]
                break
        else:
            break
    return order


def _part(memory: Lifetimes, steps: list[int], spans: dict[int, tuple[int, int]], window: range) -> Lifetimes:
    """The window as a problem of its own. An extra first step makes the storages that are live on entry."""
    used = sorted({storage for step in steps for storage in memory.steps[step].uses})
    number = {storage: index for index, storage in enumerate(used)}
    entry = Step(tuple(number[storage] for storage in used if spans[storage][0] < window.start))
    inner = [Step(tuple(map(number.__getitem__, uses)), extra) for uses, extra in map(memory.steps.__getitem__, steps)]
    outputs = {number[storage] for storage in used if spans[storage][1] >= window.stop or storage in memory.outputs}
    return Lifetimes([memory.sizes[storage] for storage in used], [entry, *inner], outputs)


def _edges(precedence: Precedence, steps: list[int]) -> Precedence:
    number = {step: index for index, step in enumerate(steps, start=1)}
    needs = ({0, *(number[other] for other in precedence.before[step] if other in number)} for step in steps)
    return Precedence([Access(), *map(Access, needs)])
