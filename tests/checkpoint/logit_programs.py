"""Seeded programs on a model's logits, with views, broadcasting, writes and reductions in any order."""

import random
import warnings

import torch

import torch_memkit as memkit
from tests.checkpoint.heads import LanguageModel
from tests.checkpoint.support import fresh
from tests.support import assert_same


def _real(x, *sizes):
    return torch.linspace(-2, 3, torch.Size(sizes).numel()).view(sizes).to(x.device, x.dtype)


def _changed_later(x):
    result = x + (row := _real(x, x.shape[-1]))
    row.zero_()
    return result


def _written(x):
    result = x * 2
    return result.clone() + result.sub_(_real(x, *x.shape[:-1], 1)).clamp_(max=0.5)


STEPS = [
    lambda x: x / 0.7,
    lambda x: x.tanh(),
    lambda x: x.sigmoid(),
    lambda x: x.log_softmax(-1),
    lambda x: x.softmax(-1) * x,
    lambda x: x - x.logsumexp(-1, keepdim=True),
    lambda x: x - x.amax(-1, keepdim=True),
    lambda x: x.clamp(min=0).pow(2),
    lambda x: torch.where(x > 0.1, x, 0.25),
    lambda x: x.bfloat16().add(x.bfloat16(), alpha=0.3).float(),
    lambda x: x[:, 1:],
    lambda x: x[:, ::2],
    lambda x: x[:, :-1] - x[:, 1:],
    lambda x: x[..., 1:-2],
    lambda x: x[:1] * x[-1:],
    lambda x: torch.cat([x[1:], x[:1]]),
    lambda x: torch.cat([x, x[:, :3]], 1),
    lambda x: torch.stack([each.neg() for each in x]),
    lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    lambda x: x.flatten(0, 1).exp().neg()[None],
    _changed_later,
    _written,
]
ENDS = [
    lambda x: x.sum(-1),
    lambda x: x.mean(-1),
    lambda x: x.max(-1).values,
    lambda x: x.var(-1),
    lambda x: x[:, -1].sum(-1),
    lambda x: x.sum((0, 1)),
    lambda x: x.gather(2, x.detach().argmin(-1, keepdim=True)),
]


def assert_program_on_logits(seed, budget, device="cpu"):
    def results(budget):
        draw, model = random.Random(seed), fresh(LanguageModel).to(device)
        if budget:
            memkit.auto_checkpoint(model, budget)
        values = [model(with_loss=False)]
        assert not budget or memkit.is_lazy(values[0])
        for step in draw.choices(STEPS, k=draw.randint(1, 4)):
            values.append(step(values[-1]))
        ends = [end(values[-1]) for end in draw.sample(ENDS, 2)]
        ends[0].sum().backward()
        return *ends, *(weight.grad for weight in model.parameters()), *draw.sample(values, 2)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "auto_checkpoint measured")  # Some of the steps make the logits whole.
        for ours, theirs in zip(results(budget), results(None), strict=True):
            assert_same(ours, theirs)
