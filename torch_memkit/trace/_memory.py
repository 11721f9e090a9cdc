"""Whether a plan fits, and the peak that it really reaches."""

import dataclasses
from collections.abc import Callable

import torch

from torch_memkit._device import free_bytes
from torch_memkit._native import _C
from torch_memkit._sizes import format_size
from torch_memkit.trace._devices import CPU, Devices
from torch_memkit.trace._plan import Plan


def check_fit(plan: Plan, devices: Devices, advice: str) -> None:
    """Linux grants more than it has and kills the process later, so waiting for an allocation to fail is not enough."""
    for device in {devices.target, CPU}:
        sizes = [storage.size * (devices.place(storage.device) == device) for storage in plan.storages]
        lifetimes = dataclasses.replace(plan.lifetimes, sizes=sizes)
        profile, free = lifetimes.profile(), free_bytes(device, with_swap=True)
        if max(profile, default=0) <= free:
            continue
        spans = lifetimes.spans()
        largest = max(spans, key=sizes.__getitem__)
        if sizes[largest] > free:
            readers = (step for step in plan.steps if plan.storages[largest] in step.reads)
            born = plan.steps[spans[largest][0]]
            step = next(readers) if plan.storages[largest].origin == "input" else born
            problem = f"{step.call.node} has a tensor of {format_size(sizes[largest])}, which cannot fit"
            advice = ""
        else:
            step = plan.steps[profile.index(max(profile))]
            problem = f"the tensors at {step.call.node} take {format_size(max(profile))}, which cannot fit"
        raise torch.OutOfMemoryError(
            f"{problem} in the {format_size(free)} of memory that is free on {device}.{advice}"
        )


def watch_peak(device: torch.device) -> Callable[[], int]:
    """A function that gives the peak since this call."""
    if device != CPU:
        torch.get_device_module(device).init()
    return _C.Meter(device).take_peak
