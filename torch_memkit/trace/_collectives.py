"""Collectives, through `torch.distributed`. As in the recorded job, each runs on until its tensors are next needed."""

import contextlib
import functools
import json
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torch_memkit.trace._calls import Call
from torch_memkit.trace._nodes import Node
from torch_memkit.trace._values import Storage, views_in

Ranks = tuple[int, ...]
_Start = Callable[..., Any]


def _each(start: _Start) -> _Start:
    return lambda *lists, **options: [start(*tensors, **options) for tensors in zip(*lists, strict=True)]


def _gather(output: Any, tensor: Any, **options: Any) -> Any:
    return getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(output, tensor, **options)


def _scatter(output: Any, tensor: Any, **options: Any) -> Any:
    return getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(output, tensor, **options)


# Each takes the recorded arguments that are tensors, numbers or lists, up to as many as it names. The trace does not
# say which reduction it was, so all are sums.
_STARTS: dict[str, tuple[int, _Start]] = {
    "allreduce_": (1, lambda t, **o: _each(dist.all_reduce)(t, **o)),
    "allreduce_coalesced_": (1, lambda t, **o: _each(dist.all_reduce)(t, **o)),
    "broadcast_": (2, lambda t, root, **o: dist.broadcast(t[0], group_src=root, **o)),
    "reduce_": (2, lambda t, root, **o: dist.reduce(t[0], group_dst=root, **o)),
    "allgather_": (2, lambda out, t, **o: _each(dist.all_gather)(out, t, **o)),
    "_allgather_base_": (2, _gather),
    "allgather_into_tensor_coalesced_": (2, _each(_gather)),
    "reduce_scatter_": (2, lambda out, t, **o: _each(dist.reduce_scatter)(out, t, **o)),
    "_reduce_scatter_base_": (2, _scatter),
    "reduce_scatter_tensor_coalesced_": (2, _each(_scatter)),
    "gather_": (3, lambda out, t, root, **o: dist.gather(t[0], out[0] if out else None, group_dst=root, **o)),
    "scatter_": (3, lambda out, t, root, **o: dist.scatter(out[0], t[0] if t else None, group_src=root, **o)),
    "alltoall_": (2, lambda out, t, **o: dist.all_to_all(out, t, **o)),
    "alltoall_base_": (4, lambda out, t, a, b, **o: dist.all_to_all_single(out, t, a or None, b or None, **o)),
    "barrier": (0, lambda **o: dist.barrier(**o)),
    "monitored_barrier_": (0, lambda **o: dist.barrier(**o)),
    "send": (3, lambda t, peer, tag, group, **_: dist.P2POp(dist.isend, t[0], group=group, tag=tag, group_peer=peer)),
    "recv_": (3, lambda t, peer, tag, group, **_: dist.P2POp(dist.irecv, t[0], group=group, tag=tag, group_peer=peer)),
}
_BETWEEN_TWO = ("c10d::send", "c10d::recv_")


class Collectives:
    def __init__(self, nodes: list[Node]) -> None:
        self.groups: dict[Ranks, Any] = {}
        self.bound: list[tuple[Call, Ranks]] = []  # With the ranks of its group, or none for all.
        self._pending: dict[Storage | None, list[Any]] = {}
        self._messages: list[tuple[Call, Any]] = []  # Sends and receives that have not been started.
        # Before the c10d operators, only the backend left a record.
        modern = any(node.name.startswith("c10d::") for node in nodes)
        self._prefixes = ("c10d::",) if modern else ("nccl:", "gloo:")
        members = _members(nodes)
        self._ranks = {
            node.parent: members.get(_group_name(node), ()) for node in nodes if node.name == "record_param_comms"
        }

    def includes(self, node: Node) -> bool:
        return node.name.startswith(self._prefixes)

    def bind(self, node: Node) -> Call:
        if not (dist.is_available() and (dist.is_initialized() or under_torchrun())):
            return Call(node, reason="a collective, which needs torchrun and one trace for each rank")
        if node.call is not None:
            return Call(node, reason="a collective inside an aten call")
        if node.name.removeprefix("c10d::") not in _STARTS:
            return Call(node, reason="a collective that cannot be rebuilt from its record")
        count, start = _STARTS[node.name.removeprefix("c10d::")]
        values = [value for value in node.inputs if isinstance(value, int | list) or any(views_in(value))][:count]
        call = Call(node, arguments={str(place): value for place, value in enumerate(values)})
        ranks = self._ranks.get(node.id, ())
        call.function = functools.partial(self._start, call, start, ranks)
        self.bound.append((call, ranks))
        return call

    def _start(self, call: Call, start: _Start, ranks: Ranks, **arguments: Any) -> None:
        works = start(*arguments.values(), group=self.groups.get(ranks), async_op=True)
        if isinstance(works, dist.P2POp):
            self._messages.append((call, works))
        else:
            self._note(call, works)

    def _start_messages(self) -> None:
        """A run of them starts as one batch. NCCL runs them in order otherwise, and two ranks that both send hang."""
        messages, self._messages = self._messages, []
        for group in dict.fromkeys(message.group for _, message in messages):
            batch = [(call, message) for call, message in messages if message.group is group]
            works = dist.batch_isend_irecv([message for _, message in batch])
            # NCCL gives one work for the batch, and gloo one for each message, which can be waited for only once.
            for index, (call, _) in enumerate(batch):
                self._note(call, works[index] if len(works) == len(batch) else works)

    def _note(self, call: Call, works: Any) -> None:
        # A work holds its tensors, so those that are done must not wait for the end of the iteration.
        for storage in [storage for storage, old in self._pending.items() if all(w.is_completed() for w in old)]:
            self._wait(storage)
        for storage in {view.storage for view in call.views()} or {None}:
            self._pending.setdefault(storage, []).extend(works if isinstance(works, list) else [works])
        if not call.arguments:
            self._wait(None)

    def wait_for(self, call: Call, storages: list[Storage]) -> None:
        # Waiting before a send could leave two ranks waiting for each other's.
        if (self._pending or self._messages) and not call.is_view and call.node.name not in _BETWEEN_TWO:
            self._start_messages()
            for storage in storages:
                self._wait(storage)

    def finish(self) -> None:
        self._start_messages()
        for storage in list(self._pending):
            self._wait(storage)

    def _wait(self, storage: Storage | None) -> None:
        works = self._pending.pop(storage, ())
        for work in works:
            work.wait()


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def _group_name(node: Node) -> str:
    names = (value[0] for value in node.inputs if isinstance(value, list) and value and isinstance(value[0], str))
    return next(names, "")


def _members(nodes: list[Node]) -> dict[str, Ranks]:
    members: dict[str, Ranks] = {}
    for node in nodes:
        if node.name.startswith("## process_group:init"):
            # The observer cuts long strings, and then every collective runs on all ranks.
            with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError, OverflowError):
                members |= {str(g["pg_name"]): tuple(sorted(map(int, g["ranks"]))) for g in json.loads(node.inputs[0])}
    return members
