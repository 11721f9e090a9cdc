"""How long a step's copies take, beside its kernels."""

import math

import torch

from torch_memkit import _cards
from torch_memkit.checkpoint._driver import PassState
from torch_memkit.step._costs import move_cost

# A backward pass takes about twice as long as its forward pass.
_PASSES = 3


def forecast(latest: PassState, device: torch.device, moved_bytes: int, fetched_bytes: int, state_bytes: int) -> str:
    graph, rates = latest.workload.graph, _cards.rates_of(device)
    kernels = _PASSES * sum(op.cost for op in graph.ops.values() if op.verb == "run")
    kernels += sum(graph.ops[i].cost for i in latest.planned.plan.schedule if i >= 0 and graph.ops[i].verb == "run")
    # On a GPU the two directions run at once, and more comes in than goes out. A disk has to do both.
    copies = move_cost(device, moved_bytes, state_bytes)
    if device.type != "cpu" and copies == move_cost(device, moved_bytes, 0):
        copies = move_cost(device, fetched_bytes, 0)
    # Kernels grow with the input, and the copies of state do not.
    tokens = math.ceil(latest.workload.tokens * copies / max(kernels, 1))
    hidden = "They are hidden" if copies <= kernels else f"They would be hidden from about {tokens:,} tokens a step"
    return (
        f"Copies take about {copies / rates.flops:.2g} s a step, beside {kernels / rates.flops:.2g} s of kernels, "
        f"at the rates of {rates.source}. {hidden}."
    )
