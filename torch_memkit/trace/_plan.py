"""The steps of one iteration, and when each storage is born and freed. Nothing is allocated here."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch_memkit import _lifetimes
from torch_memkit.trace import _fill, _indices
from torch_memkit.trace._calls import Call, bind
from torch_memkit.trace._collectives import Collectives
from torch_memkit.trace._devices import Devices
from torch_memkit.trace._nodes import Node
from torch_memkit.trace._storages import Storages
from torch_memkit.trace._strides import Strides
from torch_memkit.trace._values import Storage, View, views_in

# They only wrap calls that are replayed, or label them.
_WRAPPERS = ("_c10d_functional", "c10d_functional", "profiler::", "prim::")


class Result(NamedTuple):
    """A new storage that a call returns."""

    place: int  # Among the results,
    item: int | None  # and in a list.
    numel: int
    storage: Storage


@dataclass(eq=False, slots=True)
class Step:
    call: Call
    repairs: list[_indices.Repair]
    tensors: list[tuple[str, Any]]  # The arguments that hold any.
    reads: list[Storage]
    results: list[Result]
    saved: list[Storage] = field(default_factory=list)
    frees: list[Storage] = field(default_factory=list)


@dataclass
class Plan:
    steps: list[Step]
    storages: list[Storage]
    inputs: list[Storage]
    read: set[Storage]  # By any step.
    ranges: dict[Storage, _fill.Range]
    blank: set[Storage]
    lifetimes: _lifetimes.Lifetimes


def make_plan(nodes: list[Node], devices: Devices, collectives: Collectives, *, lazy: bool, recycle: bool) -> Plan:
    storages = Storages()
    steps = [_step(call) for call in _calls(nodes, devices, storages, collectives)]
    positions = {step.call.node.id: position for position, step in enumerate(steps)}
    read = {storage for step in steps for storage in step.reads}
    for storage, _ in sorted(storages.last_returned.items(), key=lambda item: item[1]):
        if storage.origin == "saved" and storage in read:
            steps[positions[storage.call]].saved.append(storage)
    inputs = [storage for storage in storages.all if storage.origin == "input" and storage in read]

    uses = defaultdict(list, {0: [] if lazy else list(inputs)})
    for position, step in enumerate(steps):
        uses[position] += [*step.reads, *step.saved, *(result.storage for result in step.results)]
    kept = set()
    for storage in () if recycle else {storage for used in uses.values() for storage in used}:
        # Even so, one whose address was taken over had been freed, and keeping every step's activations would not fit.
        if storage.origin == "input" or storage.replaced_in is None:
            kept.add(storage.index)
        else:
            uses[max(positions[storage.replaced_in] - 1, positions[storage.call])].append(storage)
    lifetimes = _lifetimes.Lifetimes(
        [storage.size for storage in storages.all],
        [_lifetimes.Step(tuple(storage.index for storage in uses[position])) for position in range(len(steps))],
        kept,
    )
    for index, (_, last) in lifetimes.spans().items():
        if index not in kept:
            steps[last].frees.append(storages.all[index])

    calls = [step.call for step in steps]
    ranges = _fill.ranges(calls, [step.repairs for step in steps])
    return Plan(steps, storages.all, inputs, read, ranges, _fill.read_before_written(calls), lifetimes)


def _calls(nodes: list[Node], devices: Devices, storages: Storages, collectives: Collectives) -> list[Call]:
    calls, strides = [], Strides()
    for node in nodes:
        if node.call is node:
            call = bind(node, devices, storages)
        elif node.is_aten:
            storages.returned(node)
            continue
        elif collectives.includes(node):
            call = collectives.bind(node)
        elif node.call is None and (node.is_kernel or node.schema) and not node.name.startswith(_WRAPPERS):
            call = Call(node, reason="not an aten operator. Any aten calls inside it are replayed")
        else:
            continue
        # What a skipped call reads must be found too, since its results may be views of that.
        for view in call.views() if call.function else views_in(node.inputs):
            strides.recall(view)
            storages.read(view, node)
        if node.is_aten:
            strides.learn(call)
            storages.returned(node)
        calls.append(call)
    return calls


def _step(call: Call) -> Step:
    try:
        repairs = _indices.repairs(call)
    except (LookupError, TypeError, AttributeError, ValueError, RuntimeError, StopIteration):
        call, repairs = Call(call.node, reason="its arguments and results do not suit each other"), []
    results: dict[Storage, Result] = {}
    for place, value in enumerate(call.node.outputs):
        for item, view in enumerate(value) if isinstance(value, list) else [(None, value)]:
            if isinstance(view, View) and view.storage is not None and view.storage.call == call.node.id:
                results.setdefault(view.storage, Result(place, item, view.numel, view.storage))
    reads = dict.fromkeys(view.storage for view in call.views() if view.storage is not None)
    tensors = [(name, value) for name, value in call.arguments.items() if any(views_in(value))]
    return Step(call, repairs, tensors, list(reads), list(results.values()))
