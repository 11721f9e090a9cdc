import os
import subprocess
import sys
import textwrap

import pytest

from tests.support import ROOT
from torch_memkit.doctor._trials import ON_EACH_DEVICE

pytestmark = pytest.mark.slow


def doctor(tmp_path, sabotage):
    """`sabotage` runs in the process of the trials, once it has imported the package. NumPy is missing there."""
    hook = f"""
        import sys
        sys.modules["numpy"] = None
        if sys.argv[0] == "-c":
            import os, torch, torch_memkit as memkit
            {sabotage}
    """
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(hook))
    environment = {**os.environ, "PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [sys.executable, "-m", "torch_memkit", "doctor"], env=environment, capture_output=True, text=True
    )
    return result.returncode, result.stdout


def test_every_tool_passes_with_torch_alone(tmp_path):
    status, report = doctor(tmp_path, "pass")
    assert status == 0 and all(f"ok  {name} on cpu" in report for name in ON_EACH_DEVICE), report
    assert os.path.expanduser("~/") not in report


def test_a_crash_a_wrong_bit_and_an_idle_budget_are_findings_and_the_rest_still_runs(tmp_path):
    faults = [
        "memkit.lazy_load = lambda *_: os.abort()",
        "memkit.pin = lambda t: t.nextafter(t + 1)",
        "memkit.offload_weights = lambda *_, **__: None",
    ]
    status, report = doctor(tmp_path, "; ".join(faults))
    assert status == 1 and "ok  track on cpu" in report
    assert "FAIL lazy_load on cpu: the process died of SIGABRT" in report
    assert "FAIL pinning on cpu: AssertionError: the results differ" in report
    assert report.endswith("Failed: lazy_load on cpu, offload_weights on cpu, pinning on cpu.\n")
