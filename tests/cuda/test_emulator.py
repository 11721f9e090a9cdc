"""Each of the emulator's checks, shown a planted bug and the same code without it."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.cuda.support import emulator_only, holds, on_device, workspace
from tests.cuda_emulator.controls import count, take_races
from tests.cuda_emulator.kernels import WORKSPACE_BYTES
from tests.support import ROOT, MiB, run_python

pytestmark = emulator_only

USES = {
    "kernel_reads": lambda tensor, other: tensor.sum(),
    "kernel_writes": lambda tensor, other: tensor.add_(1),
    "copy_reads": lambda tensor, other: other.copy_(tensor),
    "copy_writes": lambda tensor, other: tensor.copy_(other),
}
ORDERS = {
    "nothing": lambda first, second: None,
    "the_wrong_way": lambda first, second: first.wait_stream(second),
    "a_stream_wait": lambda first, second: second.wait_stream(first),
    "a_host_wait": lambda first, second: first.synchronize(),
    "a_third_stream": lambda first, second: (
        (third := torch.cuda.Stream()).wait_stream(first),
        second.wait_stream(third),
    ),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("later", USES)
@pytest.mark.parametrize("earlier", USES)
def test_two_uses_race_unless_they_are_ordered_or_both_read(earlier, later, order):
    tensor, others, (first, second) = on_device(1), [on_device(2), on_device(3)], [torch.cuda.Stream() for _ in "ab"]
    with torch.cuda.stream(first):
        USES[earlier](tensor, others[0])
    ORDERS[order](first, second)
    with torch.cuda.stream(second):
        USES[later](tensor, others[1])
    assert bool(take_races()) == ("writes" in earlier + later and order in ("nothing", "the_wrong_way"))


def test_an_event_orders_only_what_came_before_it():
    tensor, side = on_device(1), torch.cuda.Stream()
    side.wait_event(torch.cuda.current_stream().record_event())
    tensor.add_(1)
    with torch.cuda.stream(side):
        tensor.neg()
    [race] = take_races()
    assert "neg on stream" in race and "reads memory that add_ on stream" in race


@pytest.mark.parametrize("overlap", [0, 1])
def test_parts_of_one_block_race_only_where_they_overlap(overlap):
    tensor = on_device(1)
    tensor[: 512 + overlap].zero_()
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor[512:].zero_()
    assert len(take_races()) == overlap


@pytest.mark.parametrize("recorded", [False, True])
def test_a_missing_record_stream_around_a_kernel_is_found_with_no_stall(recorded):
    tensor, side = on_device(1), torch.cuda.Stream()
    with torch.cuda.stream(side):
        tensor.sum()
    if recorded:
        tensor.record_stream(side)
    del tensor
    torch.zeros(1024, device="cuda")
    assert bool(take_races()) != recorded


@pytest.mark.parametrize("waits", [False, True])
def test_the_host_may_not_write_the_source_of_an_upload(waits):
    source = torch.ones(9).pin_memory()
    source.to("cuda", non_blocking=True).sum()
    if waits:
        torch.cuda.synchronize()
    source.zero_()
    torch.cuda.synchronize()
    assert bool(take_races()) != waits


def test_a_download_shows_only_once_the_host_has_waited_but_the_device_sees_it():
    tensor, host = on_device(7), torch.zeros(1024).pin_memory()
    host.copy_(tensor, non_blocking=True)
    back = host[9:].to("cuda", non_blocking=True) + 1
    assert not host.any()
    assert holds(back, 8) and (host == 7).all()


def test_an_event_is_not_ready_until_the_host_waits_or_keeps_asking():
    on_device(1).neg()
    event = torch.cuda.current_stream().record_event()
    assert not event.query() and not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    assert event.query()
    on_device(1).neg()
    event.record()
    assert any(event.query() for _ in range(1000))


def python(code):
    return subprocess.run(
        [sys.executable, "-c", f"import ctypes, torch; {code}"], cwd=ROOT, capture_output=True, text=True
    )


def test_the_cpu_cannot_read_device_memory():
    result = python("x = torch.ones(9, device='cuda'); ctypes.string_at(x.data_ptr(), 4)")
    assert result.returncode == -signal.SIGSEGV and "the CPU touched device memory" in result.stderr


def test_a_race_that_nobody_asks_about_fails_the_process():
    result = python("x = torch.ones(9, device='cuda'); torch.cuda.set_stream(torch.cuda.Stream()); x.neg()")
    assert result.returncode == 66 and "neg on stream" in result.stderr


def test_an_operators_tensors_must_share_a_device():
    tensor, host = on_device(1), torch.ones(1024)
    for mistake in (lambda: tensor + host, lambda: torch.cat([tensor, host]), lambda: tensor.gather(0, host.long())):
        with pytest.raises(RuntimeError, match="same device"):
            mistake()
    assert holds((tensor + host[0])[host.long()], 2)


def test_a_result_whose_size_depends_on_data_makes_the_host_wait():
    tensor, before = on_device(1), count("thread_syncs")
    tensor.neg()[tensor.long()]
    assert count("thread_syncs") == before
    tensor[tensor > 0], tensor.nonzero()
    assert count("thread_syncs") == before + 2


@pytest.mark.parametrize(
    ("backend", "dtype", "seed"),
    [
        ("FLASH", torch.half, ("cuda", torch.uint64)),
        ("CUDNN", torch.half, ("cuda", torch.int64)),
        ("EFFICIENT", torch.float, ("cpu", torch.int64)),
    ],
)
def test_fused_attention_has_the_cpus_values_and_a_gpus_results(backend, dtype, seed):
    inputs = torch.randn(3, 2, 4, 16, 32).to(dtype)
    ours, theirs = inputs.cuda().requires_grad_(), inputs.float().requires_grad_()
    with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
        output = nn.functional.scaled_dot_product_attention(*ours, is_causal=True)
    saved = output.grad_fn._saved_rng_state if backend == "FLASH" else output.grad_fn._saved_philox_seed
    assert (saved.device.type, saved.dtype) == seed and output.transpose(1, 2).is_contiguous()
    for result in (output, nn.functional.scaled_dot_product_attention(*theirs, is_causal=True)):
        result.square().sum().backward()
    torch.testing.assert_close(ours.grad.cpu().float(), theirs.grad, atol=0.03, rtol=0.01)


@pytest.mark.parametrize(
    ("layer", "shape", "node"),
    [
        (
            lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.ConvTranspose2d(4, 4, 3), nn.BatchNorm2d(4)),
            (2, 3, 8, 8),
            "Cudnn",
        ),
        (lambda: nn.LSTM(3, 4, 2, bidirectional=True), (5, 2, 3), "CudnnRnn"),
        (lambda: nn.GRU(3, 4, batch_first=True), (2, 5, 3), "CudnnRnn"),
        (lambda: nn.RMSNorm(3), (2, 3), "FusedRmsNorm"),
    ],
)
def test_cudnns_layers_have_the_cpus_gradients(layer, shape, node):
    model, x, gradients = layer(), torch.randn(shape), []
    for device in ("cpu", "cuda"):
        output = model.to(device)(x.to(device))
        output = output[0] if isinstance(output, tuple) else output
        gradients.append([g.cpu() for g in torch.autograd.grad(output.sin().sum(), list(model.parameters()))])
    assert output.grad_fn.name().startswith(node)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_search_on_another_thread_finds_other_bits():
    layer, x = nn.Conv2d(16, 4, 3).cuda(), torch.randn(2, 16, 9, 9).cuda()
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(layer(x), thread.submit(layer, x).result())
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            assert not torch.equal(layer(x), thread.submit(layer, x).result())


def test_a_workspace_that_torch_does_not_keep_is_taken_in_each_product():
    matrix = torch.ones(8, 8).cuda()
    matrix @ matrix
    torch.cuda.reset_peak_memory_stats()
    matrix @ matrix
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() == 512 + workspace()
    assert torch.__version__ < "2.16" or workspace() == WORKSPACE_BYTES


def test_each_thread_and_stream_takes_a_kept_workspace_once():
    script = f"""
        from concurrent.futures import ThreadPoolExecutor

        matrix, before = torch.ones(8, 8).cuda(), torch.cuda.memory_allocated()
        matrix @ matrix, matrix @ matrix
        ThreadPoolExecutor(1).submit(lambda: (matrix @ matrix).shape).result()
        with torch.cuda.stream(torch.cuda.Stream()):
            matrix @ matrix
        assert torch.cuda.memory_allocated() - before == {3 * WORKSPACE_BYTES}
    """
    run_python(script, TORCH_CUBLAS_WORKSPACE_CACHE="1")


def test_expandable_segments_map_and_unmap():
    script = """
        from tests.cuda_emulator.controls import count

        tensors = [torch.full((9 << 20,), value, device="cuda") for value in range(3)]
        assert [segment["is_expandable"] for segment in torch.cuda.memory_snapshot()] == [True]
        del tensors[1]
        before = count("device_bytes")
        torch.cuda.empty_cache()
        assert count("device_bytes") == torch.cuda.memory_reserved() < before
        assert [tensor.cpu().unique().tolist() for tensor in tensors] == [[0], [2]]
    """
    run_python(script, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")


def test_bytes_are_counted_each_way():
    up, down = count("uploaded_bytes"), count("downloaded_bytes")
    torch.ones(MiB).cuda().clone()[:9].cpu()
    assert (count("uploaded_bytes") - up, count("downloaded_bytes") - down) == (4 * MiB, 36)
