"""From a graph and its inputs to a scheduling problem."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from torch_memkit._compat import graphs as compat
from torch_memkit._lifetimes import Lifetimes, Step
from torch_memkit.graph._assumptions import Assumptions, describe, memory_groups
from torch_memkit.graph._interpreter import BadExample, Interpreter
from torch_memkit.graph._problem import Access
from torch_memkit.graph._values import SYMBOLS

# Resources besides memory.
_BACKWARD = "backward"
_PLACE = "place"  # Every node reads it, so none can pass a node that writes it.
_WORLD = "world"  # Generators, output, peers: foreign code may use any of them, so they are one.
_FAILURE = (
    "failure"  # A check writes it and changes to the caller's tensors read it: a failed check finds the same ones.
)


class Analysis(NamedTuple):
    nodes: list[Node]  # The steps: all but the placeholders and the output.
    accesses: list[Access]
    memories: list[Lifetimes]  # As it runs now and, if autograd keeps tensors, as it would without.
    fixed: list[Node]
    assumptions: Assumptions


def analyse(graph: Graph, roots: Mapping[str, Any], *, strict: bool) -> Analysis:
    """With `strict`, a graph that fails on these inputs raises. Otherwise the failing node stays in place."""
    grad = torch.is_grad_enabled()
    try:
        (run := Interpreter(roots, strict=strict)).run(graph, grad=grad)
    except BadExample:
        if not grad:
            raise
        # A traced training step writes to its parameters, so it runs only with autograd off.
        (run := Interpreter(roots, strict=strict)).run(graph, grad=(grad := False))

    tensors: list[torch.Tensor] = []
    facts = {key: describe(value, tensors) for key, value in roots.items() if not isinstance(value, SYMBOLS)}
    storage_of = {index: run.external[id(tensor)] for index, tensor in enumerate(tensors) if id(tensor) in run.external}
    changed = {run.storages.group(storage) for footprint in run.footprints.values() for storage in footprint.writes}
    written = frozenset(index for index, storage in storage_of.items() if run.storages.group(storage) in changed)
    groups = memory_groups(tensors, written)
    members = defaultdict(list)
    for index, storage in storage_of.items():
        members[groups[index]].append(storage)
    for storages in members.values():
        run.storages.link(storages)

    fixed = [node for node, footprint in run.footprints.items() if footprint.is_fixed]
    tracked = frozenset(index for index, tensor in enumerate(tensors) if tensor.requires_grad)
    assumptions = Assumptions(facts, groups, written, tracked, grad, run.saw_gradients, bool(fixed))
    hooked = run.met_opaque or any(map(compat.has_gradient_hooks, tensors))
    return Analysis(list(run.footprints), _accesses(run, hooked=hooked), _memories(run), fixed, assumptions)


def _accesses(run: Interpreter, *, hooked: bool) -> list[Access]:
    """With `hooked`, backward may run the user's code, which could draw numbers or notice another order."""
    group = run.storages.group
    external = {group(storage) for storage in run.external.values()}
    steps = {node: step for step, node in enumerate(run.footprints)}
    accesses = []
    last_check: list[int] = []
    for node, footprint in run.footprints.items():
        # A check may run sooner, but nothing that it protects may run before it.
        after = {*last_check, *(steps[given] for given in node.all_input_nodes if given in steps)}
        reads: set[Hashable] = {_PLACE, *map(group, footprint.reads)}
        writes: set[Hashable] = set(map(group, footprint.writes))
        if not external.isdisjoint(writes):
            reads.add(_FAILURE)
        # Backward adds up a tensor's gradients in the reverse order of its uses, and rounding depends on that order.
        writes.update(("gradient", group(storage)) for storage in footprint.sources)
        if hooked and footprint.is_differentiable:
            writes.add(_BACKWARD)
        if footprint.is_fixed:
            writes.add(_PLACE)
        if footprint.has_effect:
            writes.add(_WORLD)
        if footprint.is_check:
            writes |= {_WORLD, _FAILURE}
            last_check = [steps[node]]
        accesses.append(Access(after, reads, writes))
    return accesses


def _memories(run: Interpreter) -> list[Lifetimes]:
    storages, footprints = run.storages, run.footprints
    external = set(run.external.values())
    # Where an accelerator is in use, its memory is the one that counts.
    only_cpu = all(storages.on_cpu)
    sizes = [
        storages.size(storage) if storage not in external and on_cpu == only_cpu else 0
        for storage, on_cpu in enumerate(storages.on_cpu)
    ]
    uses = {node: footprint.reads | footprint.results | footprint.saved for node, footprint in footprints.items()}

    def lifetimes(outputs: set[int]) -> Lifetimes:
        return Lifetimes(sizes, [Step(tuple(uses[node]), footprints[node].workspace) for node in uses], outputs)

    plain = lifetimes(run.outputs)
    if not any(footprint.saved for footprint in footprints.values()):
        return [plain]
    # What a node saves lives as long as the autograd graph of some result does. Else it dies with the node's value.
    reached, kept = run.outputs | external, set(run.outputs)
    for node, footprint in reversed(footprints.items()):
        if footprint.is_differentiable and not reached.isdisjoint((footprint.results - external) | footprint.writes):
            reached |= footprint.sources
            kept |= footprint.saved
        else:
            for user in node.users.keys() & uses.keys() if footprint.saved else ():
                uses[user] |= footprint.saved
    return [lifetimes(kept), plain]
