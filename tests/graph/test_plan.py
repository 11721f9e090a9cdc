"""The planners and the checker, on plain data."""

import itertools
import random

import pytest

from torch_memkit._lifetimes import Lifetimes, Step
from torch_memkit.graph._check import check_order
from torch_memkit.graph._exact import search
from torch_memkit.graph._heuristics import heuristic_orders
from torch_memkit.graph._plan import best_order
from torch_memkit.graph._problem import Access, Precedence
from torch_memkit.graph._refine import refine


def random_problem(seed, count):
    """Each step makes the storage with its own number, and some also write to one that they read."""
    rng = random.Random(seed)
    accesses, steps = [], []
    for step in range(count):
        inputs = set(rng.sample(range(step), min(step, rng.choice([0, 1, 1, 2]))))
        accesses.append(Access(inputs, inputs, {storage for storage in inputs if rng.random() < 0.2}))
        steps.append(Step((*inputs, step), rng.choice([0, 0, 0, 30])))
    sizes = [rng.choice([0, 1, 10, 40, 100]) for _ in steps]
    return accesses, Lifetimes(sizes, steps, set(rng.sample(range(count), 2)))


def is_legal(accesses, order):
    def conflict(first, second):
        a, b = accesses[first], accesses[second]
        return first in b.after or a.writes & (b.reads | b.writes) or a.reads & b.writes

    return not any(early > late and conflict(late, early) for early, late in itertools.combinations(order, 2))


def is_accepted(accesses, order):
    try:
        check_order(accesses, order)
    except AssertionError:
        return False
    return True


def problem_of(nodes):
    """From (size, inputs) pairs. The last node is the output."""
    steps = [Step((*inputs, step)) for step, (_, inputs) in enumerate(nodes)]
    return [Access(set(inputs)) for _, inputs in nodes], Lifetimes([size for size, _ in nodes], steps, {len(nodes) - 1})


def test_a_small_graph_gets_the_optimum():
    beyond_heuristics = 0
    for seed in range(150):
        accesses, memory = random_problem(seed, 6)
        optimum = min(memory.peak(order) for order in itertools.permutations(range(6)) if is_legal(accesses, order))
        assert memory.peak(best_order(accesses, [memory])) == optimum, seed
        assert memory.peak(search(memory, Precedence(accesses), optimum + 1)) == optimum, seed
        beyond_heuristics += min(map(memory.peak, heuristic_orders(memory, Precedence(accesses)))) > optimum
    assert beyond_heuristics


@pytest.mark.parametrize("seed", range(10))
def test_the_checker_accepts_exactly_the_legal_orders(seed):
    accesses, _ = random_problem(seed, 6)
    for order in itertools.permutations(range(6)):
        assert is_accepted(accesses, order) == is_legal(accesses, order), order


@pytest.mark.parametrize("order", [[0], [0, 0], [0, 1, 1], [0, 2]])
def test_the_checker_refuses_a_lost_or_repeated_step(order):
    assert not is_accepted([Access(), Access()], order)


@pytest.mark.parametrize("seed", range(5))
def test_every_heuristic_is_legal_and_the_choice_is_never_worse(seed):
    accesses, memory = random_problem(seed, 200)
    assert all(is_legal(accesses, order) for order in heuristic_orders(memory, Precedence(accesses)))
    assert memory.peak(best_order(accesses, [memory])) <= memory.peak()


def test_an_order_that_is_worse_in_a_second_way_of_running_is_refused():
    accesses, first = problem_of([(100, []), (100, []), (1, [0]), (1, [1]), (1, [2, 3])])
    assert first.peak(best_order(accesses, [first])) < first.peak()
    second = Lifetimes([0, 0, 500, 500, 0], [Step((0,), 900), Step((1,), 900), *first.steps[2:]])
    assert second.peak(best_order(accesses, [first, second])) == second.peak()


def test_readers_that_free_a_tensor_only_together_are_hoisted_together():
    layers = 100
    nodes = [(1000, [layer - 1] if layer else []) for layer in range(layers)]
    for layer in range(layers):
        nodes += [(1, [layer]), (1, [layer]), (1, [len(nodes), len(nodes) + 1])]
    accesses, memory = problem_of([*nodes, (1, range(layers + 2, len(nodes), 3))])
    assert memory.peak(best_order(accesses, [memory])) <= 2000 + layers + 2


def test_a_tree_is_reduced_branch_by_branch():
    depth = 8
    nodes = [(100, []) for _ in range(2**depth)]
    nodes += [(100, [2 * pair, 2 * pair + 1]) for pair in range(2**depth - 1)]
    accesses, memory = problem_of(nodes)
    assert memory.peak(best_order(accesses, [memory])) == 100 * (depth + 2)


def test_the_search_around_the_peak_improves_on_the_heuristics_of_a_large_graph():
    gains = []
    for seed in range(3):
        accesses, memory = random_problem(seed, 200)
        start = min(heuristic_orders(memory, Precedence(accesses)), key=memory.peak)
        refined = refine(memory, Precedence(accesses), start)
        assert is_legal(accesses, refined)
        gains.append(memory.peak(start) - memory.peak(refined))
    assert min(gains) >= 0 and max(gains) > 0


@pytest.mark.slow
def test_a_chain_far_deeper_than_the_stack_is_planned():
    layers = 10_000
    nodes = [(100, [layer - 1] if layer else []) for layer in range(layers)]
    accesses, memory = problem_of([*nodes, *((0, [layer]) for layer in range(layers)), (0, range(layers, 2 * layers))])
    assert min(map(memory.peak, heuristic_orders(memory, Precedence(accesses)))) == 200
