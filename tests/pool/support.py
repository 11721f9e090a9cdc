import contextlib

import torch
from torch import nn

import torch_memkit as memkit
from tests.support import assert_same

WIDTH = 128
WEIGHT = 4 * WIDTH * WIDTH
BUDGET = 8 * WEIGHT  # The weights take twice that.


def network(depth=16):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(depth)))


def fitted(budget=BUDGET, build=network):
    """Built lazily, so that `track` sees all of its memory."""
    memkit.fit(model := memkit.lazy_alloc()(build)(), budget)
    return model


def rows(count=32):
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(count))


def train(model, optimizer, steps=2):
    for _ in range(steps):
        model(rows()).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
    return optimizer


@contextlib.contextmanager
def within(budget):
    with memkit.track() as record:
        yield
    assert record.peak_bytes <= budget, record.summary()


def compare(program, build=network, budget=BUDGET, outside=0):
    """`program` takes a model and returns tensors. `outside` is the bytes of the inputs that it makes."""
    expected, model = program(build()), fitted(budget, build)
    with within(budget + outside):
        actual = program(model)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same(ours, theirs)
