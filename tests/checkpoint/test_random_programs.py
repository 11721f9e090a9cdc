"""Random graphs with skips, views, writes in place and random draws, at budgets down to the smallest."""

import random

import pytest
import torch
from torch import nn

from tests.checkpoint.support import backward_of, batch, compare, fresh, smallest_budget, train

X = batch(512)


def patched(a, b):
    result = a + 1
    result[:, :16] += b[:, 16:32] * 2
    return result


MOVES = [
    lambda a, b, layer: layer(a),
    lambda a, b, layer: layer(a).relu_(),
    lambda a, b, layer: layer(a).mul_(0.5).add_(b),
    lambda a, b, layer: a + b,
    lambda a, b, layer: a * b.sigmoid(),
    lambda a, b, layer: a.tanh(),
    lambda a, b, layer: a.softmax(-1),
    lambda a, b, layer: nn.functional.dropout(a, 0.2),
    lambda a, b, layer: a * torch.rand_like(b),
    lambda a, b, layer: nn.functional.layer_norm(a, (64,)),
    lambda a, b, layer: a.t().contiguous().t(),
    lambda a, b, layer: a.view(8, 64, 64).transpose(1, 2).reshape(512, 64) if a.is_contiguous() else a,
    lambda a, b, layer: torch.cat([a.chunk(2, 1)[1], b.chunk(2, 1)[0].cos()], 1),
    lambda a, b, layer: (a[:, :32] @ b[:128, 32:].t()).softmax(1) @ b[:128],
    lambda a, b, layer: a.sort(1).values,
    lambda a, b, layer: torch.where(b.detach() > 0, a, -a),
    lambda a, b, layer: a - b.mean(0),
    lambda a, b, layer: a.double().sin().float(),
    lambda a, b, layer: patched(a, b),
]


class Program(nn.Module):
    def __init__(self, seed):
        super().__init__()
        choices = random.Random(seed)
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))
        self.moves = [
            (choices.choice(MOVES), max(index - int(choices.expovariate(0.3)), 0), choices.randrange(4))
            for index in range(choices.randrange(15, 60))
        ]

    def forward(self, x):
        values = {0: self.layers[0](x)}
        for index, (move, other, layer) in enumerate(self.moves):
            values[index + 1] = move(values[index], values[other], self.layers[layer])
            wanted = {index + 1, *(later for _, later, _ in self.moves[index + 1 :])}
            values = {key: value for key, value in values.items() if key in wanted}
        return values[len(self.moves)]


def step(model, _):
    return backward_of(model(X).square().mean())


@pytest.mark.parametrize("seed", range(25))
def test_a_random_program_fits_and_equals_plain_training(seed):
    def build():
        return Program(seed)

    smallest, plain = smallest_budget(build, step), train(fresh(build), step, 1)[0].peak
    for budget in (smallest, smallest + int(random.Random(seed).random() * max(plain - smallest, 0))):
        compare(build, step, budget=budget)
