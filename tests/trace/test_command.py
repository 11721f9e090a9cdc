import json
import socket
import subprocess
import sys

import pytest

from tests.support import ROOT, run_python
from tests.trace.traces import Tensor, write
from torch_memkit import cli
from torch_memkit.trace import _clock

NEG = ("neg", [Tensor(1, 256)], [Tensor(2, 256)])


def test_json_has_the_reports_fields(tmp_path, capsys):
    path = write(tmp_path, NEG, ("gone", [], []))
    assert cli.main(["replay", str(path), "--lazy", "--recycle", "--device", "cpu", "--iterations", "2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["peak_bytes"], report["replayed"], report["skipped"]) == (2048, 2, {"aten::gone": 2})
    assert len(report["iteration_seconds"]) == 2 and list(report["operator_seconds"]) == ["aten::neg"]


def test_names_from_the_file_cannot_drive_the_terminal(tmp_path, capsys):
    assert cli.main(["replay", str(write(tmp_path, NEG, ("\x1b[2J\nPeak\ud800", [], [])))]) == 0
    output = capsys.readouterr().out
    assert output.startswith("Replayed 1 calls on cpu, and skipped 1.\nPeak memory: 2.0 KiB\n")
    assert r"aten::\x1b[2J\nPeak\ud800: torch" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.json"], "No such file"),
        (["trace.json", "--iterations", "0"], "iterations must be"),
        (["trace.json", "--device", "gpu"], "'gpu' is not a device"),
        (["trace.json", "--device", "cuda:99"], "cannot replay on cuda:99"),
    ],
)
def test_bad_arguments_get_one_line(arguments, message, tmp_path, capsys, monkeypatch):
    write(tmp_path, NEG)
    monkeypatch.chdir(tmp_path)
    assert cli.main(["replay", *arguments]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("torch-memkit: ") and message in line


def test_a_long_run_shows_progress(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(_clock, "LOG_SECONDS", 0)
    cli.main(["replay", str(write(tmp_path, NEG)), "--iterations", "2"])
    assert capsys.readouterr().err == "replay: 1 of 2 calls (50%)\nreplay: 2 of 2 calls (100%)\n"


def test_a_kernel_that_crashes_is_an_error_with_its_node(tmp_path):
    result = run_python(f"""
        import os, signal, sys
        from torch_memkit import cli
        library = torch.library.Library("aten", "IMPL")
        library.impl("exp", lambda tensor: os.kill(os.getpid(), signal.SIGSEGV), "CPU")
        sys.argv = ["torch-memkit", "replay", {str(write(tmp_path, NEG, ("exp", *NEG[1:])))!r}]
        assert cli.main() == 1
    """)
    assert "the replay died of SIGSEGV at node 3." in result.stderr


@pytest.mark.slow
def test_collectives_run_under_torchrun(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [*launcher, "--nproc-per-node=2", "-m", "tests.trace.ranks", str(tmp_path)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert sorted(json.loads(line)["rank"] for line in result.stdout.splitlines()) == [0, 1]
