"""A program is a function of `hold`, which it calls with its model at the point where a user would call `fit`."""

import contextlib
import warnings

import torch
from torch import nn

import torch_memkit as memkit
from tests.pool.programs import digest, warm_up

WIDTH, DEPTH = 256, 16
WEIGHT = 4 * WIDTH * WIDTH
# It is too small for any operator to overflow under `fit`, and half of what the weights alone take.
BUDGET = 8 * WEIGHT
TOOLS = ["budget", "fit"]


def network(layer=None, depth=DEPTH):
    layer = layer or (lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH)))
    return nn.Sequential(*(layer() for _ in range(depth)))


def train(model, steps=3, rows=32, device="cpu"):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(torch.randn(rows, WIDTH, device=device)).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step(), optimizer.zero_grad()
    return model


def bits_of(model):
    return [digest(w.to_local() if hasattr(w, "to_local") else w) for w in model.parameters()]


def check(tool, program, budget=BUDGET, device="cpu", observe=bits_of):
    """The program must have plain torch's bits, and the allocator must find it within the budget once it is held."""
    warm_up(device)
    torch.manual_seed(0)
    expected = observe(program(lambda model: model))
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("error", "torch-memkit goes over|fit goes over|fit cannot move")
        records = []

        def hold(model):
            memkit.fit(model, budget)
            records.append(stack.enter_context(memkit.track()))
            return model

        if tool == "budget":
            memkit.budget(budget, device=device).remove()
            records.append(stack.enter_context(memkit.track()))
            stack.enter_context(memkit.budget(budget, device=device))
        actual = observe(program(hold if tool == "fit" else lambda model: model))
    assert actual == expected
    # Under `fit`, inputs and the copy from which a digest is taken are outside the budget.
    assert records[0].peak_bytes <= budget + 2 * WEIGHT * (tool == "fit"), records[0].summary()
