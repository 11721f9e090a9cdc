"""`replay`."""

import contextlib
import gc
import os
from collections import Counter
from pathlib import Path

import torch

from torch_memkit import _supported
from torch_memkit.trace import _devices, _memory, _ranks
from torch_memkit.trace._clock import Progress
from torch_memkit.trace._collectives import Collectives
from torch_memkit.trace._nodes import read_nodes
from torch_memkit.trace._plan import make_plan
from torch_memkit.trace._report import ReplayReport
from torch_memkit.trace._run import ALLOCATION, Runner


def replay(
    trace: str | os.PathLike[str],
    *,
    lazy: bool = False,
    recycle: bool = False,
    device: torch.device | str | int | None = None,
    iterations: int = 1,
) -> ReplayReport:
    """Run the calls in a file from `torch.profiler.ExecutionTraceObserver`, on made-up values.

    With `lazy`, a storage is allocated at its first use. With `recycle`, it is freed after its last. `{rank}` in the
    path stands for this process's rank.
    """
    if isinstance(iterations, bool) or not isinstance(iterations, int) or iterations < 1:
        raise ValueError(f"iterations must be a whole number from 1 up, not {iterations!r}.")
    _supported.require("replay", extension=False)
    requested = None if device is None else _devices.choose(device)
    rank = _ranks.rank()
    path = Path(trace)
    by_rank = "{rank}" in str(path) and not path.exists()

    with contextlib.ExitStack() as stack:
        # A plan is millions of objects, and one sweep over them would be charged to whichever operator was running.
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        nodes = read_nodes(Path(str(path).replace("{rank}", str(rank or 0))) if by_rank else path)
        devices, collectives = _devices.Devices(nodes, requested), Collectives(nodes)
        target = devices.target
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        plan = make_plan(nodes, devices, collectives, lazy=lazy, recycle=recycle)
        _memory.check_fit(plan, devices, "" if lazy and recycle else " Replay with lazy and recycle.")
        _seed(stack, target)
        stack.enter_context(_ranks.joined(collectives, target, all_replay=by_rank and rank is not None))
        runner = Runner(plan, devices, collectives)
        stack.callback(runner.release)
        progress = stack.enter_context(contextlib.closing(Progress(len(plan.steps) * iterations)))
        peak = _memory.watch_peak(target)
        times, allocations, seconds = [], [], Counter[str]()
        for _ in range(iterations):
            runner.prepare(lazy=lazy)
            start = runner.clock.now()
            runner.iterate(progress)
            times.append(runner.clock.now() - start)
            spent = runner.clock.take()
            allocations.append(spent.pop(ALLOCATION, 0.0))
            seconds.update(spent)
        return ReplayReport(
            device=str(target),
            rank=rank,
            peak_bytes=peak(),
            replayed=runner.replayed.total(),
            skipped=dict(runner.skipped),
            skip_reasons=runner.reasons,
            iteration_seconds=times,
            allocation_seconds=allocations,
            operator_calls=dict(runner.replayed),
            operator_seconds=dict(seconds.most_common()),
        )


def _seed(stack: contextlib.ExitStack, device: torch.device) -> None:
    """Each replay draws the same values, and leaves the caller's generators as they were."""
    if device.type == "cpu":
        stack.enter_context(torch.random.fork_rng(devices=[]))
    else:
        stack.enter_context(torch.accelerator.device_index(device.index))
        stack.enter_context(torch.random.fork_rng(devices=[device.index], device_type=device.type))
        torch.get_device_module(device).manual_seed(0)
    torch.default_generator.manual_seed(0)
