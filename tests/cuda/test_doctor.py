from tests.support import run_python
from torch_memkit.doctor._trials import ON_EACH_DEVICE


def test_doctor_tries_every_tool_on_the_device():
    report = run_python("from torch_memkit.cli import main; assert main(['doctor']) == 0").stdout
    assert all(f"ok  {name} on cuda" in report for name in ON_EACH_DEVICE) and "ok  pinned pool" in report


def test_on_rocm_torchs_own_allocator_pins_and_doctor_says_so():
    run_python("""
        import pytest
        from torch_memkit.doctor import _trials

        torch.cuda.init()
        torch.version.hip = "7.0"
        assert memkit.pin(torch.ones(9)).is_pinned() and memkit.pinned.stats()["active_requests.current"] == 0
        with pytest.raises(_trials.Unavailable, match="on ROCm"):
            _trials.pinned_pool()
    """)
