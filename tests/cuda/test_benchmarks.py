from benchmarks import transfer
from tests.support import MiB


def test_the_transfer_benchmark_is_ready_for_a_gpu():
    assert [row[1] for row in transfer.bandwidth(MiB, 1)] == ["pageable", "torch's pinned", "memkit.pin", "memkit.pin_"]
    assert [row[0] for row in transfer.overlap(MiB, 8, 1)][::3] == ["no copy", "memkit.to_device"]
