import random

import pytest
import torch

import torch_memkit as memkit
from benchmarks.measure import profiled_peak
from tests.support import MiB, assert_same_module, run_python
from tests.tracking.support import Net, Training, batch, block, convolutions, mlp, spike, table


@pytest.mark.parametrize("make", [mlp, convolutions])
def test_training_has_the_profilers_peak_and_the_plain_results(make):
    plain = Training(make, "cuda").steps()
    tracked = Training(make, "cuda")
    with memkit.track() as record:
        expected = profiled_peak(tracked.steps, "cuda")
    assert record.peak_bytes == expected > 0
    assert record.summary().startswith("Peak on cuda:0") and "\nPeak on cpu" in record.summary()
    assert_same_module(tracked.model, plain.model)


@pytest.mark.parametrize("seed", range(3))
def test_blocks_count_as_the_allocator_rounds_them_and_older_ones_lower_the_level(seed):
    choices = random.Random(seed)

    def some_bytes():
        return torch.empty(choices.randrange(1, choices.choice([2000, 12 * MiB])), dtype=torch.uint8, device="cuda")

    held = [some_bytes() for _ in range(8)]
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    with memkit.track() as record:
        for _ in range(200):
            held[choices.randrange(8)] = some_bytes()
            assert record.peak_bytes == torch.cuda.max_memory_allocated() - start


def test_memory_from_before_the_block_is_accounted_for():
    older = block(20, "cuda")
    with memkit.track() as record:
        del older
        spike("cuda")
    assert record.peak_bytes == 44 * MiB
    assert "of the memory from before the block: 20.0 MiB" in record.summary()


def test_the_backward_thread_is_followed():
    model, x = Net().cuda(), batch("cuda")
    model.first.register_forward_hook(lambda *call: call[2].register_hook(lambda _: spike("cuda")) and None)
    model(x).sum().backward()  # On a GPU, this leaves cuBLAS its workspace.
    model.zero_grad()
    with memkit.track() as record:
        model(x).sum().backward()
    assert "in the backward pass of Net.first\n" in record.summary()
    assert table(record)["Net.second"] == {"Weights": "2.0 MiB", "Gradients": "2.0 MiB", "Temporaries": "1.0 MiB"}


def test_the_users_peak_and_history_are_left_alone():
    spike("cuda")
    highest = torch.cuda.max_memory_allocated()
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    try:
        with memkit.track() as record:
            block(2, "cuda")
        block(4, "cuda")
        events = torch.cuda.memory._snapshot()["device_traces"][0]
    finally:
        torch.cuda.memory._record_memory_history(None)
    assert [event["size"] for event in events if event["action"] == "alloc"] == [2 * MiB, 4 * MiB]
    assert (record.peak_bytes, torch.cuda.max_memory_allocated()) == (2 * MiB, highest)


def test_pinned_bytes_of_the_pool_of_torch_and_in_place():
    run_python("""
        from tests.tracking.support import block
        torch.cuda.init()
        with memkit.track() as record:
            with memkit.pinned_alloc():
                pooled = block(1)
            torchs, in_place = block(2).pin_memory(), memkit.pin_(block(4))
            torch.nn.Identity()(pooled)
            del pooled, in_place
        assert "Pinned: 7.0 MiB at the highest reading, 2.0 MiB at the end" in record.summary(), record.summary()
    """)


def test_copies_under_stream_safe_are_counted():
    source = torch.arange(MiB, dtype=torch.float32)
    with memkit.track() as record, memkit.stream_safe(max_pending="1MiB"):
        back = memkit.to_device(memkit.to_device(source, "cuda") * 2, "cpu")
    assert record.peak_bytes == 8 * MiB and torch.equal(back, source * 2)


def test_it_starts_no_cuda_and_sees_one_that_starts_inside_the_block():
    run_python("""
        with memkit.track() as record:
            torch.nn.Linear(4, 4)(torch.ones(4))
            assert record.summary().startswith("Peak on cpu") and not torch.cuda.is_initialized()
            torch.empty(1024, device="cuda")
        assert record.summary().startswith("Peak on cuda:0: 4.0 KiB")
    """)


def test_the_summary_says_when_the_allocator_reports_nothing():
    code = """
        torch.cuda.init()
        with memkit.track() as record:
            pass
        assert "CUDA memory was not counted" in record.summary()
    """
    run_python(code, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
