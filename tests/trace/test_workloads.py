from collections import Counter

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import torch_memkit as memkit
from benchmarks.measure import profiled_peak
from tests.trace import workloads
from tests.trace.traces import SlowNumbers, Watch, outermost_calls, public_trace, record


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_every_outermost_call_is_replayed_on_normal_numbers(name, tmp_path):
    # The first step makes the optimizer's state from zeros, where a lost epsilon would give NaN.
    path = record(tmp_path / "trace.json", workloads.WORKLOADS[name]())
    with SlowNumbers() as numbers:
        report = memkit.replay(path, lazy=True, recycle=name != "indexing", iterations=2)
    assert report.skip_reasons == {}
    assert report.operator_calls == Counter(2 * outermost_calls(path))
    assert numbers.checked and not numbers.found


@pytest.mark.parametrize("make", [workloads.convolutional, workloads.transformer])
def test_a_replay_does_the_arithmetic_of_the_job_once(make, tmp_path):
    step = make()
    path = record(tmp_path / "trace.json", step)
    with FlopCounterMode(display=False) as original:
        step()
    with FlopCounterMode(display=False) as replayed:
        memkit.replay(path)
    assert replayed.get_total_flops() == original.get_total_flops() > 0


@pytest.mark.parametrize("make", [lambda: workloads.convolutional(64), lambda: workloads.transformer(length=64)])
def test_lazy_and_recycled_storage_peaks_as_the_job_did(make, tmp_path):
    jobs = []
    original = profiled_peak(lambda: jobs.append(step := make()) or [step(), step()])
    path = record(tmp_path / "trace.json", lambda: [jobs[0](), jobs[0]()])
    peak = memkit.replay(path, lazy=True, recycle=True).peak_bytes
    assert 0.85 * original < peak < 1.1 * original
    assert memkit.replay(path).peak_bytes > peak


def test_backward_reads_the_tensors_that_forward_saved(tmp_path):
    images = torch.randn(2, 3, 8, 8, requires_grad=True)
    path = record(tmp_path / "trace.json", lambda: torch.nn.BatchNorm2d(3)(images).sum().backward())
    with Watch("native_batch_norm_backward") as watch:
        memkit.replay(path, lazy=True, recycle=True)
    [(_, inputs, _, _, _, mean, inverse_deviation, *_)] = watch.calls
    torch.testing.assert_close(mean, inputs.mean((0, 2, 3)))
    torch.testing.assert_close(inverse_deviation, (inputs.var((0, 2, 3), correction=0) + 1e-5).rsqrt())


def test_autocast_multiplies_in_the_recorded_precision(tmp_path):
    layer, inputs = torch.nn.Linear(4, 4), torch.randn(2, 4)
    path = record(tmp_path / "trace.json", torch.autocast("cpu")(lambda: layer(inputs)))
    with Watch("addmm") as watch:
        memkit.replay(path)
    assert [call[-1].dtype for call in watch.calls] == [torch.bfloat16]


def test_a_mask_selects_as_many_elements_as_it_did(tmp_path):
    values = torch.arange(100.0)
    path = record(tmp_path / "trace.json", lambda: values[values > 92])
    with Watch("index") as watch:
        memkit.replay(path)
    assert [call[-1].shape for call in watch.calls] == [(7,)]


def test_a_replay_is_repeatable_and_leaves_the_generator_alone(tmp_path):
    path = record(tmp_path / "trace.json", lambda: torch.randn(5) * torch.tensor([1.0] * 5))
    state = torch.get_rng_state()
    with Watch("mul") as watch:
        memkit.replay(path)
        assert torch.equal(torch.get_rng_state(), state)
        torch.manual_seed(1)
        with torch.inference_mode():
            memkit.replay(path)
    assert torch.equal(watch.calls[0][-1], watch.calls[1][-1])


def test_the_public_linear_trace_replays_whole():
    report = memkit.replay(public_trace("linear-1.0.1"), lazy=True, recycle=True, device="cpu")
    assert (report.replayed, report.skipped) == (320, {})


@pytest.mark.slow
def test_the_public_two_gpu_trace_replays_with_its_collectives_listed():
    report = memkit.replay(public_trace("resnet50-2gpu-1.1.0"), lazy=True, recycle=True, device="cpu")
    assert (report.replayed, report.skipped) == (3684, {"c10d::broadcast_": 6, "c10d::allreduce_": 15})
    assert report.operator_calls["aten::cudnn_batch_norm_backward"] == 159
