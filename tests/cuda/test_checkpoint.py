import pytest
import torch
from torch import nn

import torch_memkit as memkit
from tests.checkpoint.support import backward_of, batch, blocks, fresh, smallest_budget
from tests.cuda.support import active_blocks, emulator_only
from tests.cuda_emulator.controls import count
from tests.support import assert_same, assert_same_module


def build():
    return blocks(lambda: nn.Sequential(nn.BatchNorm1d(256), nn.Dropout(0.1)), count=6).cuda()


def step(model, _):
    return backward_of(model(batch(1024).cuda()).square().mean())


def train(budget=None, **options):
    model = fresh(build)
    step(fresh(build), 0)  # cuBLAS takes its workspace once.
    plan, peaks, x = budget and memkit.auto_checkpoint(model, budget, **options), [], batch(1024).cuda()
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        model(x).square().mean().backward()
        peaks.append(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.zero_grad(set_to_none=False)
    return model, torch.cuda.get_rng_state(), peaks, plan


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("with_example", [False, True])
def test_training_on_the_device_fits_and_equals_plain_training(offload, with_example):
    expected, generator, plain_peaks, _ = train()
    budget = max(plain_peaks) * 2 // 5
    model, state, peaks, plan = train(budget, args=batch(1024).cuda() if with_example else None, offload=offload)
    assert_same_module(model, expected)
    assert_same(state, generator)
    assert max(peaks) <= budget
    assert plan.predicted_peak == pytest.approx(peaks[-1], rel=0.1)


def test_the_smallest_budget_works():
    smallest = smallest_budget(build, step)
    assert max(train(smallest)[2]) <= smallest


@emulator_only
def test_offloading_trades_recomputing_for_pinned_copies():
    budget = max(train()[2]) // 3
    recomputing, blocks_before, copies = train(budget)[3], active_blocks(), count("pinned_copies")
    offloading = train(budget, offload=True)[3]
    assert offloading.extra_flops < recomputing.extra_flops / 2
    assert "Parked in pinned memory" in str(offloading) and count("pinned_copies") > copies
    torch.cuda.synchronize()
    memkit.pinned.empty_cache()
    assert active_blocks() == blocks_before
