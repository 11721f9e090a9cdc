"""The spill files stay near what is live in them. Each case has a process of its own, and so files of its own."""

import pytest

from tests.support import run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def test_batches_of_varying_length_with_forking_workers(tmp_path):
    run_python(f"""
        from benchmarks.scaling import spill_over_steps

        readings = spill_over_steps(60, {str(tmp_path)!r})
        assert all(0 < on_disk <= 1.5 * live + (64 << 20) for on_disk, live in readings), readings
    """)
