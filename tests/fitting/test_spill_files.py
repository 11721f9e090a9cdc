"""The spill files stay near what is live in them. Each case has a process of its own, and so files of its own."""

import pytest

from tests.support import HAS_WRITE_HOOK, run_python


def test_batches_of_varying_length_with_forking_workers(tmp_path):
    run_python(f"""
        from benchmarks.scaling import spill_over_steps

        readings = spill_over_steps(60, {str(tmp_path)!r})
        assert all(0 < on_disk <= 1.5 * live + (64 << 20) for on_disk, live in readings), readings
    """)


@pytest.mark.skipif(not HAS_WRITE_HOOK, reason="this torch does not report a write before it happens")
def test_the_copy_of_an_overwritten_input_goes_to_the_spill_dir_too(tmp_path):
    run_python(f"""
        from benchmarks.scaling import bytes_on_disk
        from tests.checkpoint.support import Lambda, batch, blocks

        model = torch.nn.Sequential(Lambda(lambda x: x * 2), *blocks(count=4))
        memkit.fit(model, "min", spill_dir={str(tmp_path)!r})
        loss = model(x := batch(2048)).square().mean()
        elsewhere = bytes_on_disk("/") - bytes_on_disk({str(tmp_path)!r})
        x.data.zero_()
        assert bytes_on_disk("/") - elsewhere == bytes_on_disk({str(tmp_path)!r}) > 0
        loss.backward()
    """)
