"""A dry run leaves the process as it found it."""

import contextlib
import copy
import os

import pytest
import torch
from torch import nn

import torch_memkit as memkit
from tests.support import assert_same, assert_same_module
from tests.tracking.support import Net, Training, batch


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_placeholder_that_is_left_over_raises_before_it_harms_a_file(device, tmp_path):
    path = tmp_path / "model.pt"
    with memkit.track(dry_run=True):
        model = Net().to(device)
    torch.save(torch.ones(3), path)
    with pytest.raises(RuntimeError, match="placeholder from a dry run that has ended"):
        torch.save(model.state_dict(), path)
    assert torch.load(path).tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="has ended"), memkit.track(dry_run=True):
        model(batch(device))
    if device == "cpu":
        with pytest.raises(RuntimeError, match="has ended"):
            model(batch())


def wide():
    layers = nn.Linear(64, 512), nn.BatchNorm1d(512), nn.Dropout(), nn.Linear(512, 8), nn.BatchNorm1d(8)
    return nn.Sequential(*layers), torch.randn(16, 64)


@pytest.mark.parametrize(("device", "steps_before"), [("cpu", 0), ("cpu", 2), ("cuda", 0)])
def test_training_goes_on_afterwards_with_the_same_bits(device, steps_before):
    def train(interlude):
        training = Training(wide).steps(steps_before)
        schedule, generator = torch.optim.lr_scheduler.StepLR(training.optimizer, 1), torch.Generator().manual_seed(1)
        pending = training.model(training.inputs).sum()
        if interlude:
            with contextlib.suppress(KeyError), memkit.track(dry_run=True):
                dry = copy.copy(training)
                dry.losses, dry.inputs = [], training.inputs.mul_(torch.rand(64, generator=generator)).to(device)
                dry.model.to(device)
                dry.steps(2), schedule.step()
                dry.model(dry.inputs).sum().backward()
                raise KeyError
        pending.backward()
        return training.steps(2), schedule.last_epoch, torch.rand(3, generator=generator)

    (expected, epoch, draws), (actual, our_epoch, our_draws) = train(False), train(True)
    assert_same_module(actual.model, expected.model), assert_same(our_draws, draws)
    assert (actual.losses, our_epoch) == (expected.losses, epoch)


def test_torch_is_as_it_was():
    def state():
        owners = torch.cuda, torch.cuda.memory, torch._C, torch.Tensor, torch.UntypedStorage, torch.storage
        names = ("aten::mm", "aten::empty.memory_format", "aten::scaled_dot_product_attention")
        tables = [
            [line.partition(" registered")[0] for line in torch._C._dispatch_dump_table(name).splitlines()]
            for name in names
        ]
        return (
            [dict(vars(owner)) for owner in owners],
            tables,
            torch.autograd.is_multithreading_enabled(),
            dict(os.environ),
        )

    for _ in range(2):  # The first imports modules.
        before = state()
        with memkit.track(dry_run=True):
            from torch.cuda import is_available

            Training(device="cuda").steps(1)
    assert state() == before and is_available() == torch.cuda.is_available()
