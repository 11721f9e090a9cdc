"""Validating an order. It works from the accesses, so a fault in the planners or in their edges cannot hide."""

from collections.abc import Hashable, Sequence

from torch_memkit._lifetimes import Order
from torch_memkit.graph._problem import Access


def check_order(accesses: Sequence[Access], order: Order) -> None:
    """Raise unless every step runs once, after those that it needs, and sees the writes that it saw when traced."""
    traced = range(len(accesses))
    if sorted(order) != list(traced):
        raise AssertionError(f"the order does not run each of the {len(accesses)} steps once.")
    expected, actual = _writers_seen(accesses, traced), _writers_seen(accesses, order)
    done: set[int] = set()
    for step in order:
        if missing := accesses[step].after - done:
            raise AssertionError(f"step {step} runs before step {min(missing)}, which it needs.")
        if actual[step] != expected[step]:
            raise AssertionError(f"step {step} sees the writes of {actual[step]}, not of {expected[step]}.")
        done.add(step)


def _writers_seen(accesses: Sequence[Access], order: Order) -> dict[int, dict[Hashable, int | None]]:
    latest: dict[Hashable, int] = {}
    seen = {}
    for step in order:
        _, reads, writes = accesses[step]
        seen[step] = {resource: latest.get(resource) for resource in (*reads, *writes)}
        latest.update(dict.fromkeys(writes, step))
    return seen
