import pytest
import torch

import torch_memkit as memkit
from tests.support import MiB
from tests.trace.traces import Tensor, Watch, record, write

N = MiB // 4


@pytest.mark.parametrize(("flags", "mebibytes"), [(False, 9), (True, 3)])
def test_a_cuda_trace_runs_on_the_device_with_the_peak_worked_out_by_hand(flags, mebibytes, tmp_path):
    def at(storage):
        return Tensor(storage, N, device="cuda:3")

    path = write(tmp_path, *[("mul.Tensor", [at(10 + i), at(50 + i)], [at(11 + i)]) for i in range(4)])
    before = torch.cuda.memory_allocated()
    report = memkit.replay(path, lazy=flags, recycle=flags, iterations=2)
    assert (report.device, report.replayed, report.peak_bytes) == ("cuda:0", 8, mebibytes * MiB)
    assert list(report.operator_seconds) == ["aten::mul"]
    assert torch.cuda.memory_allocated() == before


def test_host_tensors_of_a_cuda_trace_stay_on_the_host(tmp_path):
    batch = torch.randn(8)
    path = record(tmp_path / "trace.json", lambda: batch.neg().pin_memory().cuda().neg())
    with Watch("neg") as watch:
        assert memkit.replay(path).skipped == {}
    assert [call[0].device.type for call in watch.calls] == ["cpu", "cuda"]


def test_a_cpu_trace_moves_to_the_device_only_when_asked(tmp_path):
    path = record(tmp_path / "trace.json", lambda: torch.ones(8).neg())
    with Watch("neg") as watch:
        memkit.replay(path)
        memkit.replay(path, device="cuda")
    assert [call[0].device.type for call in watch.calls] == ["cpu", "cuda"]


def test_a_tensor_too_large_for_the_device_is_refused(tmp_path):
    huge = Tensor(1, torch.cuda.mem_get_info()[1], device="cuda:0")
    with pytest.raises(torch.OutOfMemoryError, match=r"node 2 .* free on cuda:0"):
        memkit.replay(write(tmp_path, ("neg_", [huge], [huge])))


def test_the_users_peak_statistics_stay(tmp_path):
    path = record(tmp_path / "trace.json", lambda: torch.ones(8, device="cuda").neg())
    torch.empty(64 * MiB, device="cuda")
    before = torch.cuda.max_memory_allocated()
    assert memkit.replay(path).peak_bytes == 64
    assert torch.cuda.max_memory_allocated() == before
