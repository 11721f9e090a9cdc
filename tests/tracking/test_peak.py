import contextlib
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

import torch_memkit as memkit
from benchmarks.measure import profiled_peak, resident_bytes
from tests.support import MiB, assert_same_module
from tests.tracking.support import Net, Training, attention, batch, block, convolutions, mlp, spike, table


@pytest.mark.parametrize("make", [mlp, convolutions, attention])
def test_three_iterations_have_the_profilers_peak_and_the_plain_results(make):
    plain = Training(make)
    expected, generator = profiled_peak(plain.steps), torch.get_rng_state()
    tracked = Training(make)
    with memkit.track() as record:
        tracked.steps()
    assert record.peak_bytes == expected
    assert tracked.losses == plain.losses
    assert torch.equal(torch.get_rng_state(), generator)
    assert_same_module(tracked.model, plain.model)


def test_kernel_workspace_counts():
    matrix = torch.randn(128, 128)
    with memkit.track() as record:
        values = torch.linalg.svdvals(matrix)
    assert record.peak_bytes == profiled_peak(lambda: torch.linalg.svdvals(matrix)) > 100 * values.nbytes


def test_results_that_a_dispatch_mode_would_change_stay_the_same():
    def work():
        x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
        x.prod(0).sum().backward()
        return torch.cat([x.grad.flatten(), torch.linalg.svdvals(x.detach()), torch.linalg.eigvalsh(x.detach())])

    with memkit.track():
        tracked = work()
    assert torch.equal(tracked, work())


def test_a_second_thread_is_counted_under_its_own_module():
    model, x, kept = Net(), batch(), []
    thread = threading.Thread(target=lambda: kept.append(model.second(x)))
    model.first.register_forward_hook(lambda *_: (thread.start(), thread.join(), spike())[0])
    with memkit.track() as record:
        model(x)
    assert record.peak_bytes == (1 + 2 + 64) * MiB
    assert table(record)["Net.second"] == {"Weights": "2.0 MiB", "Activations": "2.0 MiB"}


def test_threads_may_open_and_close_blocks_at_once():
    def work(model, x):
        for _ in range(50):
            with memkit.track() as record:
                model(x).sum().backward()
            peaks.append(record.peak_bytes)

    peaks, threads = [], [threading.Thread(target=work, args=mlp()) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(peaks) == 150 and min(peaks) >= 3 * 128 * 256 * 4
    assert not modules._global_forward_hooks


def test_blocks_nest_and_can_be_read_while_open():
    with memkit.track() as outer:
        kept = block(3)
        block(4)
        with memkit.track() as inner:
            assert (outer.peak_bytes, inner.peak_bytes) == (7 * MiB, 0)
            del kept
            block(2)
        block(8)
    block(16)
    assert (outer.peak_bytes, inner.peak_bytes) == (8 * MiB, 2 * MiB)
    assert repr(outer) == "<MemoryRecord: a peak of 8.0 MiB on cpu>"


def test_an_empty_block_has_no_peak():
    with memkit.track() as record:
        pass
    assert record.peak_bytes == 0
    assert table(record) == {"Total": {}, "from before the block": {}, "allocated in it": {}}


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_nothing_behind_and_a_usable_record(error):
    def fail(*_):
        spike()
        raise error

    def global_state():
        hooks = [dict(value) for name, value in vars(modules).items() if name.startswith("_global") and value]
        return hooks, dict(_global_optimizer_pre_hooks), dict(_global_optimizer_post_hooks), list(warnings.filters)

    model, x, before = Net(), batch(), global_state()
    model.second.register_forward_pre_hook(fail)
    with pytest.raises(error), memkit.track() as record:
        model(x)
    assert global_state() == before
    assert record.peak_bytes == 65 * MiB
    assert "in the forward pass of Net.second\n" in record.summary()
    with memkit.track() as later:
        spike()
    assert "outside any module\n" in later.summary()


def test_a_module_that_raised_does_not_own_what_follows():
    with memkit.track() as record:
        with contextlib.suppress(RuntimeError):
            Net()(torch.ones(3))
        spike()
    assert table(record)["(no module)"] == {"Temporaries": "64.0 MiB"}


@pytest.mark.real_memory
def test_a_long_run_takes_no_more_memory_and_keeps_its_peak():
    layer, x = nn.Linear(4, 4), torch.ones(4)

    def steps(count):
        for _ in range(count):
            nn.MSELoss()(layer(x), x).backward()

    with memkit.track() as record:
        steps(500)
        spike()
        before = resident_bytes()
        steps(5000)
        grown = resident_bytes() - before
    assert grown < 4 * MiB
    assert 64 * MiB <= record.peak_bytes < 65 * MiB
    assert set(record._recording._names.values()) == {"", "Linear", "MSELoss"}
