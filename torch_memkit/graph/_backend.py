"""`torch.compile(model, backend="memkit")`."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from torch_memkit.graph._schedule import reorder


def backend(graph_module: GraphModule, example_inputs: Sequence[Any]) -> GraphModule:
    """Schedule Dynamo's own graph, and leave backward to autograd.

    AOTAutograd would offer a backward graph too, but its decompositions and its sums of gradients change bits.
    """
    # Dynamo has run this graph already, so a node that fails here shows a limit of the analysis.
    return reorder(graph_module, example_inputs, strict=False)
