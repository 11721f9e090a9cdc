"""Choosing among the orders."""

from collections.abc import Sequence

from torch_memkit._lifetimes import Lifetimes, Order
from torch_memkit.graph._check import check_order
from torch_memkit.graph._exact import floor, search
from torch_memkit.graph._heuristics import heuristic_orders
from torch_memkit.graph._problem import Access, Precedence
from torch_memkit.graph._refine import refine


def best_order(accesses: Sequence[Access], memories: Sequence[Lifetimes]) -> Order:
    """The order with the lowest peak found, or the traced one if none is lower.

    `memories` are the ways in which the graph may run, such as with and without autograd. The first decides, the
    next breaks ties, and in none may the peak rise.
    """
    precedence = Precedence(accesses)
    best: Order = range(len(accesses))
    traced = lowest = [memory.peak() for memory in memories]

    def consider(order: Order) -> None:
        nonlocal best, lowest
        check_order(accesses, order)
        peaks = [memory.peak(order) for memory in memories]
        if peaks < lowest and all(new <= old for new, old in zip(peaks, traced, strict=True)):
            best, lowest = order, peaks

    for index, memory in enumerate(memories):
        bound = floor(memory)
        orders = heuristic_orders(memory, precedence)
        while lowest[index] > bound and (order := next(orders, None)) is not None:
            consider(order)
        if lowest[index] > bound:
            consider(refine(memory, precedence, best))
        if (order := search(memory, precedence, lowest[index])) is not None:
            consider(order)
    return best
