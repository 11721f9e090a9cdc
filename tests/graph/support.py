"""Building graphs, and comparing a scheduled one with the original."""

import copy
import warnings

import torch
from torch import fx
from torch.utils import _pytree as pytree

import torch_memkit as memkit
from benchmarks.measure import profiled_peak
from tests.support import assert_same, assert_same_module


def waste(x):
    """Four large tensors, all made before any is reduced: something for every schedule to improve."""
    large = [x.repeat(64 + index) for index in range(4)]
    return torch.stack([tensor.sum() for tensor in large])


def trace(function, *leaf_types):
    class Tracer(fx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, leaf_types) or super().is_leaf_module(module, name)

    tracer = Tracer()
    graph = tracer.trace(function)
    return fx.GraphModule(tracer.root, graph)


def names(module):
    return [node.name for node in module.graph.nodes]


def assert_same_tree(actual, expected):
    (ours, our_spec), (theirs, their_spec) = pytree.tree_flatten(actual), pytree.tree_flatten(expected)
    assert our_spec == their_spec
    for our, their in zip(ours, theirs, strict=True):
        if isinstance(their, torch.Tensor):
            assert_same(our, their)
        else:
            assert our == their


def outcome(module, inputs):
    """Everything that a seeded call leaves behind, backward included."""
    torch.manual_seed(0)
    output = module(*inputs)
    tensors = [leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, torch.Tensor)]
    if tracked := [tensor for tensor in tensors if tensor.requires_grad]:
        torch.autograd.backward(tracked, [torch.randn_like(tensor) for tensor in tracked])
    given = [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
    gradients = [tensor.grad for tensor in (*given, *module.parameters()) if tensor.is_leaf]
    return output, given, gradients, torch.get_rng_state()


def check(module, *inputs, improves=True):
    """Schedule `module`, and require a call in the new order to leave the same bits as a call of the original."""
    original, original_inputs = copy.deepcopy((module, inputs))
    generator = torch.get_rng_state()
    scheduled = memkit.schedule(module, *inputs)
    assert torch.equal(torch.get_rng_state(), generator)
    assert sorted(names(scheduled)) == sorted(names(module))
    assert scheduled.meta["peak_after"] <= scheduled.meta["peak_before"] - improves
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "running the traced order")
        assert_same_tree(outcome(scheduled, inputs), outcome(original, original_inputs))
    assert_same_module(scheduled, original)
    return scheduled


def measured_peak(module, *inputs):
    return profiled_peak(lambda: module(*inputs))
