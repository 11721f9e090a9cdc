"""Leases of kernels outside the dispatcher. A copy between raw addresses stands for such a kernel."""

import ctypes

import pytest
import torch

import torch_memkit as memkit
from tests.cuda.support import delay, holds
from tests.support import MiB
from torch_memkit._compat.integrations import triton

COUNT, DEVICE_TO_DEVICE = MiB // 4, 3


def copy_by_address(source, target):
    pointers = [ctypes.c_void_p(each) for each in (target.data_ptr(), source.data_ptr())]
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    assert ctypes.CDLL(None).cudaMemcpyAsync(*pointers, ctypes.c_size_t(source.nbytes), DEVICE_TO_DEVICE, stream) == 0


@torch.library.custom_op("memkit_tests_leases::copy", mutates_args=["target"])
def custom_copy(source: torch.Tensor, target: torch.Tensor) -> None:
    copy_by_address(source, target)


def filled(value):
    return torch.full((COUNT,), float(value), device="cuda")


@pytest.mark.parametrize("launch", [custom_copy, lambda *tensors: triton._launch(copy_by_address, *tensors)])
def test_a_lease_lasts_until_a_stalled_stream_has_passed_the_kernel(launch):
    with memkit.budget("6MiB") as handle:
        source, target = filled(7), filled(0)
        torch.cuda.synchronize()
        with torch.cuda.stream(delay(torch.cuda.Stream())):
            launch(source, target)
        others = [filled(index) for index in range(12)]
        assert not memkit._native._C.resident_bytes([source, target])
        assert holds(target, 7) and holds(source, 7) and all(map(holds, others, range(12)))
    assert handle.peak_bytes <= 6 * MiB


def test_what_a_cuda_graph_uses_stays_resident_and_is_named():
    with memkit.budget("6MiB") as handle:
        away, *others = [filled(index) for index in range(8)]
        source, target = filled(7), filled(0)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            target.copy_(source)
            with pytest.raises(RuntimeError, match="cannot be fetched during graph capture"):
                target.copy_(away)
        for value in (8, 9):
            source.fill_(value)
            assert [other.mean().item() for other in others] == list(range(1, 8))
            graph.replay()
            assert holds(target, value)
        assert holds(away, 0)
    assert handle.peak_bytes <= 6 * MiB and "Could not move: 2.0 MiB" in repr(handle)
