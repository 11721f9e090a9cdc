import threading

import torch

from benchmarks.measure import profiled_peak
from tests.support import MiB
from torch_memkit import _native


def meter():
    return _native.extension().Meter(torch.device("cpu"))


def test_the_peak_is_the_profilers_with_convolution_workspace():
    layer, images = torch.nn.Conv2d(16, 16, 3), torch.randn(8, 16, 64, 64)
    measuring = meter()
    expected = profiled_peak(lambda: layer(images).sum().backward())
    assert measuring.take_peak() == expected > 2 * layer(images).nbytes


def test_only_blocks_born_later_count_and_on_any_thread():
    outer = meter()
    older, kept = torch.empty(MiB, dtype=torch.uint8), []
    inner = meter()
    thread = threading.Thread(target=lambda: kept.append(torch.empty(2 * MiB, dtype=torch.uint8)))
    thread.start()
    thread.join()
    del older
    assert (inner.current(), inner.take_peak()) == (2 * MiB, 2 * MiB)
    assert (outer.current(), outer.take_peak(), outer.take_peak()) == (2 * MiB, 3 * MiB, 2 * MiB)
