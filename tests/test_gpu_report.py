import signal
import subprocess
import sys
import time

from tests.support import ROOT
from tools.gpu_report import Part, run_all


def part(name, code, limit=60):
    return Part(name, ["-c", code], limit)


def test_a_crash_a_hang_and_the_deadline_are_all_in_the_report(tmp_path):
    parts = [
        part("sound", "print('forty-two')"),
        part("failing", "exit(3)"),
        part("crashing", "import os; print('last words'); os.abort()"),
        part("hanging", "import time; print('stuck here'); time.sleep(600)"),
        part("late", "pass"),
    ]
    assert not run_all(parts, tmp_path / "report.md", 8)
    assert [each.outcome for each in parts] == ["passed", "failed", "died of SIGABRT", "timed out", "not run"]
    report = (tmp_path / "report.md").read_text()
    assert all(text in report for text in ("forty-two", "last words", "stuck here", "| late | not run |"))


def test_the_report_survives_its_writer_being_killed(tmp_path):
    path = tmp_path / "report.md"
    waits = "import os, time; parent = os.getppid(); print('halfway')\nwhile os.getppid() == parent: time.sleep(0.1)"
    code = f"from tools.gpu_report import *; run_all([Part('slow', ['-c', {waits!r}], 60)], Path({str(path)!r}), 60)"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as process:
        while not (path.exists() and "halfway" in path.read_text()):
            assert process.poll() is None
            time.sleep(0.1)
        process.send_signal(signal.SIGKILL)
    assert "| slow | cut off while running |" in path.read_text()
