"""Training one model plainly and an equal one under a budget, and comparing everything that can be seen."""

import re
from typing import NamedTuple

import pytest
import torch
from torch import nn

import torch_memkit as memkit
from benchmarks.measure import profiled_peak
from tests.support import assert_same, state_of


class Block(nn.Module):
    def __init__(self, width=64, middle=None):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.middle = middle or nn.Dropout(0.1)

    def forward(self, x):
        return x + self.down(self.middle(nn.functional.gelu(self.up(self.norm(x)))))


def blocks(middle=lambda: None, count=8):
    return nn.Sequential(*(Block(middle=middle()) for _ in range(count)))


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def batch(rows=256, seed=0):
    return torch.randn(rows, 64, generator=torch.Generator().manual_seed(seed))


BATCH = batch()


def backward_of(loss):
    loss.backward()
    return loss.detach()


def usual_step(model, index):
    return backward_of(model(BATCH).square().mean())


class Step(NamedTuple):
    peak: int
    predicted: int | None
    extra_flops: int | None
    seen: dict


def fresh(build):
    """With gradients, which are then outside the budget."""
    torch.manual_seed(0)
    model = build()
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    return model


def train(model, step=usual_step, steps=3, plan=None, set_to_none=False):
    history, results = [], []
    for index in range(steps):
        model.zero_grad(set_to_none)
        peak = profiled_peak(lambda: results.append(step(model, index)))  # noqa: B023
        seen = {"result": results.pop(), "generator": torch.get_rng_state(), **state_of(model)}
        seen |= {f"{name}.grad": w.grad for name, w in model.named_parameters() if w.grad is not None}
        seen = {name: tensor.detach().clone() for name, tensor in seen.items()}
        history.append(Step(peak, plan and plan.predicted_peak, plan and plan.extra_flops, seen))
        torch.optim.SGD(model.parameters(), 0.01).step()
    return history


def assert_same_history(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert list(ours.seen) == list(theirs.seen)
        for name, tensor in ours.seen.items():
            assert_same(tensor, theirs.seen[name])


def smallest_budget(build, step=usual_step, set_to_none=False):
    model = fresh(build)
    model.zero_grad(set_to_none)
    memkit.auto_checkpoint(model, 1)
    with pytest.raises(ValueError, match="smallest budget") as refusal:
        step(model, 0)
    return int(re.search(r"works is (\d+) bytes", str(refusal.value))[1])


def compare(build, step=usual_step, share=0.5, steps=3, budget=None, predicts=True, set_to_none=False):
    """Trains both ways, with that `share` of the plain peak as the budget, and returns the checkpointed steps."""
    expected = train(fresh(build), step, steps, set_to_none=set_to_none)
    budget = budget or int(share * max(plain.peak for plain in expected))
    model = fresh(build)
    actual = train(model, step, steps, memkit.auto_checkpoint(model, budget), set_to_none)
    assert_same_history(actual, expected)
    assert max(ours.peak for ours in actual) <= budget
    for ours in actual if predicts else ():
        assert ours.predicted == pytest.approx(ours.peak, rel=0.1)
    return actual
