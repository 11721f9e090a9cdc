"""Seeded random programs must give eager's values, strides, errors, versions and generator state."""

import contextlib
import os
import random

import pytest
import torch

import torch_memkit as memkit
from tests.support import bits

PROGRAMS = int(os.environ.get("MEMKIT_TEST_PROGRAMS", "600"))
SHAPES = [(), (1,), (5,), (16,), (37,), (4, 4), (1, 37), (37, 1), (6, 37), (2, 1, 16), (2, 3, 4, 4), (0, 4)]
DTYPES = [torch.float32] * 4 + [torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.bool]


def number(r):
    return r.choice([2, -3, 0, 0.5, 1.7, True])


def part(r, t):
    dim = r.randrange(t.dim())
    start = r.randrange(t.shape[dim])
    return t[(slice(None),) * dim + (slice(start, r.randint(start, t.shape[dim]), r.choice([1, 1, 2])),)]


def assign_data(r, a, b):
    a.data = b


FACTORIES = [
    lambda r: torch.randn(r.choice(SHAPES), dtype=r.choice(DTYPES)),
    lambda r: torch.rand(r.choice(SHAPES), dtype=r.choice(DTYPES)),
    lambda r: torch.full(r.choice(SHAPES), number(r), dtype=r.choice(DTYPES)),
    lambda r: torch.randint(1, 9, r.choice(SHAPES)),
    lambda r: torch.arange(number(r), 37, r.choice([1, 0.7, 9])),
    lambda r: torch.linspace(-1, number(r), r.choice([0, 1, 16, 37])),
    lambda r: torch.tensor([r.random() for _ in range(r.choice([1, 16, 37]))]),
    lambda r: torch.manual_seed(r.randrange(9)),
]
OPERATIONS = [
    lambda r, a, b: part(r, a),
    lambda r, a, b: a[r.randrange(2)],
    lambda r, a, b: a.transpose(0, -1),
    lambda r, a, b: a.reshape(-1),
    lambda r, a, b: a.unsqueeze(0).expand(2, *a.shape),
    lambda r, a, b: a.chunk(2)[-1],
    lambda r, a, b: a.diagonal(),
    lambda r, a, b: r.choice([a.detach(), a.data]),
    lambda r, a, b: a.view(torch.int16) if a.is_floating_point() else a,
    lambda r, a, b: r.choice([a.squeeze_, a.t_])(),
    lambda r, a, b: a.set_(b),
    assign_data,
    lambda r, a, b: a.to(r.choice(DTYPES)),
    lambda r, a, b: a.contiguous(memory_format=r.choice([torch.contiguous_format, torch.channels_last])),
    lambda r, a, b: a.clone(),
    lambda r, a, b: r.choice([torch.randn_like, torch.ones_like])(a),
    lambda r, a, b: a.normal_(number(r), r.choice([1, 0.02, -1])),
    lambda r, a, b: a.uniform_(-1, 2),
    lambda r, a, b: r.choice([a.bernoulli_, a.exponential_])(0.4),
    lambda r, a, b: a.fill_(r.choice([number(r), b])),
    lambda r, a, b: part(r, a).zero_(),
    lambda r, a, b: a.copy_(b),
    lambda r, a, b: part(r, a).copy_(part(r, a)),
    lambda r, a, b: r.choice([a.add_, a.sub_, a.mul_, a.div_, a.pow_, a.clamp_])(r.choice([number(r), a, b])),
    lambda r, a, b: r.choice([a.add, a.mul, a.div, a.pow, a.lt, a.eq, a.__rsub__])(r.choice([number(r), b])),
    lambda r, a, b: r.choice([a.exp_, a.abs_, a.erfinv_, a.neg_, a.tril_, a.sqrt, a.sin, a.sign, a.triu])(),
    lambda r, a, b: a.add(b, alpha=number(r)),
    lambda r, a, b: torch.where(a > 0, a, b),
    lambda r, a, b: a.masked_fill_(b > 0, number(r)),
    lambda r, a, b: r.choice([torch.cat, torch.stack])([a, b]),
    lambda r, a, b: a.index_put_((torch.tensor([0]),), a.new_ones(())),
    lambda r, a, b: a[torch.tensor([0, 0])],
    lambda r, a, b: r.choice([a.cumsum, a.cumsum_, a.sum, a.flip])(0),
    lambda r, a, b: bits(a).tolist(),
    lambda r, a, b: repr(a.sum().item()),
    lambda r, a, b: a.data_ptr() != 0 or a.numel() == 0,
]


def run(seed, context):
    r = random.Random(seed)
    torch.manual_seed(seed)
    tensors, log = [torch.ones(16)], []
    for _ in range(4):
        with context() if r.random() < 0.8 else contextlib.nullcontext():
            for _ in range(12):
                # Each line has its own choices, so that one that fails early does not shift the rest.
                line = random.Random(r.random())
                a, b = r.choice(tensors[-5:]), r.choice(tensors)
                try:
                    factory = line.random() < 0.25
                    result = line.choice(FACTORIES)(line) if factory else line.choice(OPERATIONS)(line, a, b)
                except (RuntimeError, IndexError, ValueError, TypeError) as error:
                    result = (type(error), str(error))
                if isinstance(result, torch.Tensor):
                    tensors.append(result)
                elif not isinstance(result, torch.Generator):
                    log.append(result)
    lazy = sum(map(memkit.is_lazy, tensors))
    log.append(torch.get_rng_state().tolist())
    r.shuffle(tensors)
    log += [(t.shape, t.stride(), t.storage_offset(), t.dtype, t._version, bits(t).tolist()) for t in tensors]
    return log, lazy


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("group", range(4))
def test_random_programs_equal_eager(group):
    stayed_lazy = 0
    for seed in range(group, PROGRAMS, 4):
        actual, lazy = run(seed, memkit.lazy_alloc)
        for ours, theirs in zip(actual, run(seed, contextlib.nullcontext)[0], strict=True):
            assert ours == theirs, f"seed {seed}"
        stayed_lazy += lazy
    assert stayed_lazy > PROGRAMS
