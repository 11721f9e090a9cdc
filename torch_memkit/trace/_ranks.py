"""Joining the other ranks, and checking before anything runs that no collective would wait for ever."""

import contextlib
import datetime
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from torch_memkit.trace._calls import Call
from torch_memkit.trace._collectives import Collectives, Ranks, under_torchrun

_PATIENCE = datetime.timedelta(minutes=10)
_sessions = itertools.count()


def rank() -> int | None:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    return int(os.environ["RANK"]) if under_torchrun() else None


@contextlib.contextmanager
def joined(collectives: Collectives, device: torch.device, *, all_replay: bool) -> Iterator[None]:
    """If all ranks are known to replay, one with no collectives joins too, so that the others are not left waiting."""
    with contextlib.ExitStack() as stack:
        if collectives.bound or all_replay:
            if not dist.is_initialized():
                store, own, size = next(rendezvous("env://"))
                # Torchrun's store outlives a group, and would give the next one the addresses of the last.
                store = dist.PrefixStore(f"memkit/{next(_sessions)}", store)  # type: ignore[attr-defined]
                backend = (
                    "gloo"
                    if device.type == "cpu"
                    else f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
                )
                dist.init_process_group(backend, store=store, rank=own, world_size=size, timeout=_PATIENCE)
                stack.callback(dist.destroy_process_group)
            for ranks in _agree(collectives):
                group = collectives.groups[ranks] = dist.new_group(list(ranks))
                if dist.get_rank() in ranks:
                    stack.callback(dist.destroy_process_group, group)
            # NCCL sets a group up in its first call, and needs all members for that. A batch of sends may have two.
            for ranks in [(), *collectives.groups] if device.type != "cpu" else ():
                if not ranks or dist.get_rank() in ranks:
                    dist.all_reduce(torch.zeros(1, device=device), group=collectives.groups.get(ranks))
        yield


def _agree(collectives: Collectives) -> list[Ranks]:
    """The groups to make. Every rank sees all the lists, so all raise the same error."""
    size = dist.get_world_size()
    everyone = tuple(range(size))
    own: dict[tuple[Ranks, Ranks, int], list[tuple[str, int]]] = defaultdict(list)
    for call, ranks in collectives.bound:
        own[_channel(call, ranks or everyone)].append((_describe(call), call.node.id))
    lists: list[dict[tuple[Ranks, Ranks, int], list[tuple[str, int]]]] = [{}] * size
    dist.all_gather_object(lists, dict(own))
    channels = sorted({channel for one in lists for channel in one})
    for channel in channels:
        group, members, _ = channel
        users = {user for user in everyone if channel in lists[user]}
        if not users <= set(members) <= set(group) <= set(everyone):
            raise ValueError(f"rank {min(users)}'s trace talks to the ranks {list(members)}, and this job has {size}.")
        for row in itertools.zip_longest(*(lists[member].get(channel, []) for member in members)):
            if len({entry and entry[0] for entry in row}) > 1:
                steps = (f"{entry[0]} at node {entry[1]}" if entry else "nothing more" for entry in row)
                said = "; ".join(f"rank {member} has {step}" for member, step in zip(members, steps, strict=True))
                raise ValueError(f"the ranks' traces are not from one job: {said[:1000]}.")
    return sorted({group for group, *_ in channels} - {everyone})


def _channel(call: Call, group: Ranks) -> tuple[Ranks, Ranks, int]:
    """The group, the ranks that take part, and the tag. Calls are matched in order on each of these."""
    if call.name not in ("send", "recv"):
        return group, group, -1
    peer, tag = call.arguments.get("1"), call.arguments.get("2")
    valid = isinstance(peer, int) and 0 <= peer < len(group) and group[peer] != dist.get_rank()
    pair = (dist.get_rank(), group[peer] if valid else -1)  # type: ignore[index]
    return group, pair if call.name == "send" else pair[::-1], tag if isinstance(tag, int) else 0


def _describe(call: Call) -> str:
    """What must be the same on each rank."""
    if call.name in ("send", "recv"):
        return f"a message of {[view.numel * view.dtype.itemsize for view in call.views()]} bytes"
    views = call.views()
    # Only the root of a gather has the list, and an all-to-all may be uneven.
    sizes = [] if "alltoall" in call.name else sorted({view.numel * view.dtype.itemsize for view in views})
    roots = [value for value in call.arguments.values() if isinstance(value, int)]
    return f"{call.node.name} of {sizes} bytes" + "".join(f" with root {root}" for root in roots)
