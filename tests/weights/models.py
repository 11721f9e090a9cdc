import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import torch_memkit as memkit


def network(width=16, depth=2):
    layers = [part for _ in range(depth) for part in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(*layers, nn.BatchNorm1d(width))


def lazily(make):
    return memkit.lazy_alloc()(make)()


def saved_and_bound(make, folder):
    """A model bound to a checkpoint, and the ordinary model that it was saved from."""
    resident = make()
    save_file(resident.state_dict(), folder / "model.safetensors")
    model = lazily(make)
    memkit.lazy_load(model, folder)
    return model, resident


def bytes_read():
    """By this process so far, as the kernel counts them."""
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def smallest_budget(model, **options):
    try:
        memkit.offload_weights(model, 0, **options)
    except ValueError as error:
        return int(re.search(r"smallest budget that works is (\d+) bytes", str(error))[1])
    raise AssertionError("a budget of nothing was accepted")


def train(model, inputs, steps=3):
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], foreach=False)
    torch.manual_seed(0)
    for _ in range(steps):
        outputs = model(inputs)
        getattr(outputs, "logits", outputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model
