"""Random graphs with views, mutation and random operators, against the original and against every possible order."""

import operator
import os
import random

import pytest
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from tests.graph.support import check
from torch_memkit._lifetimes import Lifetimes, Step

PROGRAMS = int(os.environ.get("MEMKIT_TEST_PROGRAMS", 40))
KINDS = ["grow", "grow", "shrink", "shrink", "join", "view", "write", "draw"]


class Program:
    """A graph over vectors, with its own record of what each node does: the oracle owes nothing to the analysis."""

    def __init__(self, seed, count, kinds=KINDS):
        rng, graph = random.Random(seed), fx.Graph()
        values = [(graph.placeholder(name), storage, 8) for storage, name in enumerate("xy")]
        self.sizes, self.steps, self.needs, self.writes = [0, 0], [], [], []
        for _ in range(count):
            picks = [rng.randrange(len(values)) for _ in range(2)]
            (a, storage, length), (b, other, other_length) = values[picks[0]], values[picks[1]]
            kind, reads, written = rng.choice(kinds), {storage}, set()
            if kind == "grow":
                node, length = graph.call_function(torch.cat, ([a, a, a],)), 3 * length
            elif kind == "shrink":
                node, length = graph.call_method("sum", (a, 0, True)), 1
            elif kind == "bend":
                node = graph.call_function(torch.sin, (a,))
            elif kind == "join":
                node, length, reads = graph.call_function(torch.cat, ([a, b],)), length + other_length, {storage, other}
            elif kind == "view":
                node, length = (
                    graph.call_function(operator.getitem, (a, slice(length // 2, None))),
                    length - length // 2,
                )
            elif kind == "write":
                node, written = graph.call_method(rng.choice(["neg_", "cos_"]), (a,)), {storage}
            else:
                node, written = graph.call_function(torch.rand_like, (a,)), {"generator"}
            if kind not in ("view", "write"):
                storage = len(self.sizes)
                self.sizes.append(4 * length)
            values.append((node, storage, length))
            self.steps.append(Step((*reads, storage)))
            self.needs.append({pick - 2 for pick in picks[: 1 + (kind == "join")] if pick >= 2})
            self.writes.append(written)
        outputs = [values[-1], *rng.sample(values, max(1, count // 5))]
        graph.output([node for node, _, _ in outputs])
        self.module = fx.GraphModule({}, graph)
        self.memory = Lifetimes(self.sizes, self.steps, {storage for _, storage, _ in outputs})

    def legal_orders(self, order=()):
        left = [step for step in range(len(self.steps)) if step not in order]
        if not left:
            yield order
        for index, step in enumerate(left):
            if not any(self._must_precede(earlier, step) for earlier in left[:index]):
                yield from self.legal_orders((*order, step))

    def _must_precede(self, first, second):
        touched = [{*self.steps[step].uses, *self.writes[step]} for step in (first, second)]
        return first in self.needs[second] or self.writes[first] & touched[1] or self.writes[second] & touched[0]


def vectors(requires_grad=False):
    torch.manual_seed(0)
    return [torch.randn(8, requires_grad=requires_grad) for _ in range(2)]


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_small_graph_keeps_its_results_and_gets_the_lowest_peak_of_all_orders(seed):
    program = Program(seed, 7)
    scheduled = check(program.module, *vectors(), improves=False)
    assert scheduled.meta["peak_before"] == program.memory.peak()
    assert scheduled.meta["peak_after"] == min(map(program.memory.peak, program.legal_orders()))


@pytest.mark.parametrize("seed", range(PROGRAMS // 4))
def test_a_larger_graph_keeps_its_results_also_as_operators_and_with_shared_inputs(seed):
    module, (x, _) = Program(seed, 40).module, vectors()
    check(module, x, x.view(-1), improves=False)
    check(make_fx(module)(*vectors()), *vectors(), improves=False)


@pytest.mark.parametrize("seed", range(PROGRAMS // 2))
def test_gradients_keep_their_bits(seed):
    program = Program(seed, 30, ["grow", "shrink", "shrink", "bend", "join", "view"])
    check(program.module, *vectors(requires_grad=True), improves=False)
