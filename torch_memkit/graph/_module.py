"""The scheduled module. It runs the traced order on any call that its own order was not made for."""

import functools
import operator
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import PythonCode

from torch_memkit._compat import graphs as compat
from torch_memkit.graph._assumptions import Assumptions
from torch_memkit.graph._interpreter import root_key

_OWN_STATE = {"_fallback", "_scheduled_code"}


class Roots:
    """Finds the values that a graph starts from: its inputs, and the attributes and modules that it names."""

    def __init__(self, graph: Graph) -> None:
        bind = compat.input_binder(graph)
        if bind is None:
            raise TypeError("schedule cannot tell how this graph takes its inputs, since it has a CodeGen of its own.")
        self.bind = bind
        self._inputs = [root_key(node) for node in graph.find_nodes(op="placeholder")]
        named = (node for node in graph.nodes if node.op in ("get_attr", "call_module"))
        self._attributes = {root_key(node): operator.attrgetter(node.target) for node in named}

    def of(self, module: GraphModule, inputs: Iterable[Any]) -> dict[str, Any]:
        attributes = {key: fetch(module) for key, fetch in self._attributes.items()}
        return dict(zip(self._inputs, inputs, strict=True)) | attributes


class Fallback:
    """The traced order, and when to take it. It holds no weights and never changes, so copies share it."""

    def __init__(self, source: GraphModule, graph: Graph, assumptions: Assumptions) -> None:
        self.graph, self.assumptions, self.roots = copy_graph(graph), assumptions, Roots(graph)
        self.forward = type(_plain_module(source, self.graph)).forward
        self.graph.owning_module = None

    def __deepcopy__(self, memo: object) -> "Fallback":
        return self

    def is_needed(self, module: GraphModule, args: Any, kwargs: Any) -> bool:
        reason = self.assumptions.broken_by(self.roots.of(module, self.roots.bind(*args, **kwargs)))
        if reason is not None:
            message = f"running the traced order: compared with the call of memkit.schedule, {reason}. Schedule again."
            warnings.warn(message, stacklevel=2)
        return reason is not None


class ScheduledModule(GraphModule):
    _fallback: Fallback | None = None
    _scheduled_code = ""

    def recompile(self) -> PythonCode:
        code = super().recompile()
        if self.code != self._scheduled_code:  # The graph was edited, and the traced one no longer matches it.
            self._fallback = None
        self._guard()
        return code

    def _guard(self) -> None:
        fallback, scheduled = self._fallback, type(self).forward
        if fallback is None:
            return

        @functools.wraps(scheduled)
        def forward(self: GraphModule, /, *args: Any, **kwargs: Any) -> Any:
            # Dynamo cannot trace the check, and its own guards do not cover shared memory.
            if torch.compiler.is_dynamo_compiling() or fallback.is_needed(self, args, kwargs):
                return fallback.forward(self, *args, **kwargs)
            return scheduled(self, *args, **kwargs)

        type(self).forward = forward  # Each GraphModule has a class to itself.

    def __copy__(self) -> GraphModule:
        return scheduled_module(self, copy_graph(self.graph), self._fallback)

    def __deepcopy__(self, memo: dict[int, Any]) -> GraphModule:
        twin = super().__deepcopy__(memo)
        assert isinstance(twin, ScheduledModule)
        return twin._with(self._fallback)

    def __reduce__(self) -> tuple[Any, ...]:
        plain = _plain_module(self, copy_graph(self.graph))
        if self._fallback is None:
            return plain.__reduce__()
        return _unpickle, (plain, _plain_module(self, copy_graph(self._fallback.graph)), self._fallback.assumptions)

    def _with(self, fallback: Fallback | None) -> "ScheduledModule":
        self._fallback, self._scheduled_code = fallback, self.code
        self._guard()
        return self


def scheduled_module(source: GraphModule, graph: Graph, fallback: Fallback | None) -> GraphModule:
    return compat.module_with_graph(source, graph, ScheduledModule, without=_OWN_STATE)._with(fallback)


def traced_graph(module: GraphModule) -> Graph:
    """The order whose results count. For a module that is scheduled already, that is not the one that it runs."""
    fallback = module._fallback if isinstance(module, ScheduledModule) else None
    return module.graph if fallback is None else fallback.graph


def copy_graph(graph: Graph, nodes: Iterable[Node] | None = None) -> Graph:
    """A copy, with the nodes in the given order."""
    result = compat.empty_graph_like(graph)
    copies: dict[Node, Node] = {}
    for node in graph.nodes if nodes is None else nodes:
        copies[node] = result.node_copy(node, copies.__getitem__)
    return result


def _plain_module(source: GraphModule, graph: Graph) -> GraphModule:
    return compat.module_with_graph(source, graph, GraphModule, without=_OWN_STATE)


def _unpickle(scheduled: GraphModule, traced: GraphModule, assumptions: Assumptions) -> GraphModule:
    # Loading traces the code again, which can add constants to either module.
    for name, value in vars(traced).items():
        vars(scheduled).setdefault(name, value)
    return scheduled_module(scheduled, scheduled.graph, Fallback(traced, traced.graph, assumptions))
