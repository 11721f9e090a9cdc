import re

import torch
from torch import nn

from tests.support import MiB

KINDS = ("Weights", "Gradients", "Activations", "Optimizer state", "Temporaries")


def table(record):
    """The summary as a user reads it: for each row, the cells that are not empty."""
    header, *rows = (re.split(r" {2,}", line.strip()) for line in record.summary().split("\n\n")[1].splitlines())
    assert header == ["Live at the peak", *KINDS, "Total"]
    return {name: {k: cell for k, cell in zip(KINDS, cells, strict=False) if cell != "-"} for name, *cells in rows}


def block(mebibytes, device="cpu"):
    return torch.empty(mebibytes * MiB, dtype=torch.uint8, device=device)


def spike(device="cpu"):
    """Puts the peak here."""
    block(64, device)


class Net(nn.Module):
    """On `batch()`, its weights are 1 and 2 MiB, and so are the results of its layers."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(512, 512, bias=False), nn.Linear(512, 1024, bias=False)

    def forward(self, x):
        return self.second(self.first(x))


def batch(device="cpu"):
    return torch.ones(512, 512, device=device)


def mlp():
    layers = nn.Linear(64, 256), nn.BatchNorm1d(256), nn.GELU(), nn.Dropout(), nn.Linear(256, 8)
    return nn.Sequential(*layers), torch.randn(128, 64)


def convolutions():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.Conv2d(16, 16, 3), nn.MaxPool2d(2)
    return nn.Sequential(*layers), torch.randn(8, 3, 32, 32)


def attention():
    return nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), torch.randn(4, 32, 64)


class Training:
    """The same model, data and random numbers each time it is made."""

    def __init__(self, make=mlp, device="cpu"):
        torch.manual_seed(0)
        self.model, self.inputs = (part.to(device) for part in make())
        self.call, self.optimizer = self.model, torch.optim.Adam(self.model.parameters())
        self.losses = []

    def steps(self, count=3):
        for _ in range(count):
            loss = self.call(self.inputs).square().mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.losses.append(loss.item())
        return self
