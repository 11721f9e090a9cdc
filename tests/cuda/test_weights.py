import copy

import pytest
import torch

import torch_memkit as memkit
from tests.cuda.support import delay, emulator_only, holds, on_device, workspace
from tests.cuda_emulator.controls import count
from tests.support import assert_same, assert_same_module
from tests.weights.models import network, saved_and_bound, train

LAYER = 512 * 512 * 4


def deep():
    return network(512, 8)


@pytest.fixture(params=["bound", "loaded"])
def models(request, tmp_path):
    model, resident = saved_and_bound(deep, tmp_path)
    return model if request.param == "bound" else copy.deepcopy(resident), resident.cuda()


def test_a_model_runs_on_the_device_within_its_budget(models):
    model, resident = models
    inputs = torch.randn(2, 512).cuda()
    expected = resident.eval()(inputs).detach()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    memkit.offload_weights(model.eval(), int(3.5 * LAYER), device="cuda")
    with torch.no_grad():
        for _ in range(3):
            assert_same(model(inputs), expected)
    assert torch.cuda.max_memory_allocated() - before <= 3.5 * LAYER + 2 * inputs.nbytes + workspace()


@pytest.mark.parametrize("layers", [2.1, 100])
def test_training_loses_no_write_and_remove_brings_the_model_home(models, layers):
    model, resident = models
    inputs = torch.randn(2, 512).cuda()
    handle = memkit.offload_weights(model, int(layers * LAYER), device="cuda")
    assert_same_module(train(model, inputs, 2), train(resident, inputs, 2))
    handle.remove()
    assert_same_module(model, resident.cpu())


def test_the_window_is_not_overwritten_while_a_slow_stream_reads_it():
    weights = torch.nn.ParameterList([torch.full((1024,), float(value)) for value in range(6)]).requires_grad_(False)
    memkit.offload_weights(weights, 2 * 4096, device="cuda")
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        targets = [on_device(-1) for _ in weights]
        with torch.cuda.stream(stream):
            for target, weight in zip(targets, weights, strict=True):
                delay(stream)
                target.copy_(weight, non_blocking=True)
        assert all(holds(target, value) for value, target in enumerate(targets))


@emulator_only
def test_weights_travel_through_pinned_memory_only(models):
    memkit.offload_weights(models[0], 3 * LAYER, device="cuda")
    inputs = torch.randn(2, 512).cuda()
    pageable, pinned = count("pageable_copies"), count("pinned_copies")
    models[0](inputs)
    assert count("pageable_copies") == pageable and count("pinned_copies") >= pinned + 16


@emulator_only
def test_a_steady_training_step_never_makes_the_host_wait(models):
    model, resident = models
    memkit.offload_weights(model, 3 * LAYER, device="cuda")
    inputs = torch.randn(2, 512).cuda()

    def steps(net, number):
        torch.manual_seed(number)
        for _ in range(number):
            net(inputs).square().mean().backward()
            torch.optim.SGD(net.parameters(), 0.1, foreach=False).step()

    steps(model, 3)
    syncs, written, pinned = count("host_syncs"), count("downloaded_bytes"), count("pinned_bytes")
    steps(model, 12)
    assert (count("host_syncs"), count("pinned_bytes")) == (syncs, pinned)
    assert count("downloaded_bytes") - written >= 12 * 5 * LAYER
    steps(resident, 3), steps(resident, 12)
    assert_same_module(model, resident)
