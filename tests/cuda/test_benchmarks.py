import pytest
import torch

from benchmarks import gpu_training, transfer
from tests.support import MiB


def test_the_transfer_benchmark_is_ready_for_a_gpu():
    assert [row[1] for row in transfer.bandwidth(MiB, 1)] == ["pageable", "torch's pinned", "memkit.pin", "memkit.pin_"]
    assert [row[0] for row in transfer.overlap(MiB, 8, 1)][::3] == ["no copy", "memkit.to_device"]


def test_the_training_benchmark_is_ready_for_a_gpu():
    rows = gpu_training.rows(128, 4, (4, 128), 1)
    assert len(rows) == 5 and int(rows[2][1]) < int(rows[0][1])


def test_the_fine_tuning_benchmark_is_ready_for_a_gpu():
    plain, fitted = gpu_training.fit_rows(256, 4, (2, 16), 1)
    assert plain[0] == "plain" and fitted[4].endswith("%")


@pytest.mark.parametrize(("free", "layers"), [(78 << 30, 16), (23 << 30, 8), (7 << 30, 2)])
def test_the_training_benchmark_is_sized_to_the_card(free, layers, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, free))
    assert gpu_training.layers_that_fit(2700 * MiB) == layers
