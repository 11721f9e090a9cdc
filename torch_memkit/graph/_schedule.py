"""The public call."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from torch_memkit import _supported
from torch_memkit.graph._analysis import analyse
from torch_memkit.graph._module import Fallback, Roots, copy_graph, scheduled_module, traced_graph
from torch_memkit.graph._plan import best_order


def schedule(graph_module: "GraphModule | torch.export.ExportedProgram", *example_inputs: Any) -> GraphModule:
    """A new module with the same results and weights, whose nodes run in the order with the lowest peak found.

    `example_inputs` are the arguments of one call, in the order of `forward`'s parameters; only their metadata is
    used. Call it in the grad mode that the result will run in. The result's `meta` has the predicted bytes, as
    "peak_before" and "peak_after", and under "fixed_nodes" the names of the nodes that nothing could be moved past.
    """
    if isinstance(graph_module, torch.export.ExportedProgram):
        graph_module = graph_module.module()
    if not isinstance(graph_module, GraphModule):
        raise TypeError(
            f"schedule takes a torch.fx.GraphModule or an ExportedProgram, not {type(graph_module).__name__}. "
            'Trace it with symbolic_trace, make_fx or torch.export, or use torch.compile(model, backend="memkit").'
        )
    if "forward" in vars(graph_module):
        raise TypeError("this module's forward has been replaced, so its graph may not be what it runs.")
    return reorder(graph_module, example_inputs, strict=True)


def reorder(module: GraphModule, example_inputs: Sequence[Any], *, strict: bool) -> GraphModule:
    _supported.require("schedule", extension=False)
    graph = traced_graph(module)
    try:
        graph.lint()
    except RuntimeError as error:
        raise ValueError(f"the graph is not valid: {error}") from error
    roots = Roots(graph)
    try:
        inputs = roots.bind(*example_inputs)
    except Exception as error:
        raise TypeError(f"the example inputs do not fit forward{inspect.signature(roots.bind)}: {error}") from error
    for node, value in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
        if isinstance(node.meta.get("val"), torch.Tensor) and not isinstance(value, torch.Tensor):
            raise TypeError(f"input {node.name!r} was traced as a tensor, but its example is a {type(value).__name__}.")

    analysis = analyse(graph, roots.of(module, inputs), strict=strict)
    order = best_order(analysis.accesses, analysis.memories)
    if list(order) == list(range(len(order))):
        result = scheduled_module(module, copy_graph(graph), None)
    else:
        steps = [analysis.nodes[step] for step in order]
        nodes = [*graph.find_nodes(op="placeholder"), *steps, *graph.find_nodes(op="output")]
        result = scheduled_module(module, copy_graph(graph, nodes), Fallback(module, graph, analysis.assumptions))
    memory = analysis.memories[0]
    fixed = [node.name for node in analysis.fixed]
    result.meta.update(peak_before=memory.peak(), peak_after=memory.peak(order), fixed_nodes=fixed)
    return result
