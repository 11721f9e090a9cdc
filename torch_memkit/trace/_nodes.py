"""The nodes of a trace in one form for every schema, in the order in which they finished."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch_memkit.trace._file import KNOWN_SCHEMAS, read_document
from torch_memkit.trace._values import decode_all


@dataclass(eq=False, slots=True)
class Node:
    id: int
    name: str
    parent: int
    thread: int
    schema: str
    inputs: list[Any]
    outputs: list[Any]
    is_kernel: bool  # Compiled by Triton.
    call: "Node | None" = None  # The outermost aten call around it, which may be itself.
    inner: "list[Node]" = field(default_factory=list)  # Of an outermost call: the aten calls inside it.

    @property
    def is_aten(self) -> bool:
        return self.name.startswith("aten::")

    def __str__(self) -> str:
        return f"node {self.id} ({self.name[:100]!r})"


def read_nodes(path: Path) -> list[Node]:
    try:
        version, raw = read_document(path)
        try:
            nodes = [_node(position, fields) for position, fields in enumerate(raw)]
        except ValueError as error:
            if version.partition("-")[0] in KNOWN_SCHEMAS:
                raise
            raise ValueError(f"its schema {version!r} is not known, and {error}") from error
        _follow_parents(nodes)
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    as_written = bool(nodes) and nodes[-1].parent == nodes[-1].id
    if as_written and any(node.name.startswith("gloo:") for node in nodes):
        _nest_by_time(nodes)
    elif not _in_finishing_order(nodes):
        nodes.sort(key=lambda node: ((node.call or node).id, node.call is node))
    for node in nodes:
        if node.call is not None and node.call is not node and node.is_aten:
            node.call.inner.append(node)
    return nodes


def _node(position: int, fields: Any) -> Node:
    match fields:
        case {"id": int(number), "name": str(name)} if 0 <= number < 2**63:
            place = f"node {number} ({name[:100]!r})"
        case _:
            raise ValueError(f"entry {position} of its nodes lacks a valid 'id' or 'name'.")
    try:
        # Schema 1.0.1 has as fields what later ones have as attributes.
        named = {**fields, **{item["name"]: item.get("value") for item in fields.get("attrs", ())}}
        parent = fields["parent"] if "parent" in fields else fields["ctrl_deps"]
        schema, thread = named.get("op_schema", ""), named.get("tid", 0)
        if not (isinstance(parent, int) and isinstance(schema, str) and isinstance(thread, int)):
            raise ValueError("its parent, op_schema or tid has the wrong type")
        used = name.startswith(("aten::", "c10d::", "record_param_comms", "## process_group:init"))
        inputs, outputs = (_side(fields, side) if used else [] for side in ("input", "output"))
    except KeyError as error:
        raise ValueError(f"{place} lacks the field {error}.") from error
    except (TypeError, AttributeError) as error:
        raise ValueError(f"{place} has a field of the wrong type ({error}).") from error
    except ValueError as error:
        raise ValueError(f"{place} is damaged: {error}.") from error
    return Node(number, name, parent, thread, schema, inputs, outputs, bool(named.get("kernel_backend")))


def _side(fields: dict[str, Any], side: str) -> list[Any]:
    values = fields[f"{side}s"]
    if isinstance(values, dict):
        return decode_all(values["values"], values["types"], values["shapes"], values.get("strides"))
    return decode_all(values, fields[f"{side}_types"], fields[f"{side}_shapes"], None)


def _follow_parents(nodes: list[Node]) -> None:
    """Set each node's `call`. A parent may be absent: it had not finished when the recording stopped."""
    by_id: dict[int, Node] = {}
    for node in nodes:
        if by_id.setdefault(node.id, node) is not node:
            raise ValueError(f"{node} has the id of {by_id[node.id]}. Were two traces written into one file?")
    done: set[int] = set()
    for node in nodes:
        chain: dict[int, Node] = {}
        above: Node | None = node
        while above is not None and above.id not in done:
            if above.id in chain:
                raise ValueError(f"{above} is its own ancestor: the parents form a cycle.")
            chain[above.id] = above
            above = by_id.get(above.parent) if above.parent != above.id else None
        call = above.call if above else None
        for link in reversed(chain.values()):
            link.call = call = call or (link if link.is_aten else None)
        done.update(chain)


def _nest_by_time(nodes: list[Node]) -> None:
    """Gloo ends its records on another thread, which pops the observer's stack and so falsifies parents.

    A call is inside another of its thread if it started later, which its id tells, and finished earlier.
    """
    latest: dict[int, Node] = {}
    for node in reversed(nodes):
        around = latest.get(node.thread)
        node.call = around if around is not None and around.id < node.id else None
        if node.call is None and node.is_aten:
            node.call = latest[node.thread] = node


def _in_finishing_order(nodes: list[Node]) -> bool:
    """The observer's own order is the only record of how threads took turns, but other tools sort the nodes."""
    threads: dict[int, list[tuple[int, bool]]] = {}
    for node in nodes:
        if node.call is not None and node.is_aten:
            threads.setdefault(node.thread, []).append((node.call.id, node.call is node))
    return all(a <= b for keys in threads.values() for a, b in itertools.pairwise(keys))
