"""`torch-memkit track`. Starting Python takes seconds, so each case runs in a fork of one that has imported torch."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.support import ROOT

LOOP = """
    import torch
    model, kept = torch.nn.Linear(256, 256).to(DEVICE), []
    optimizer = torch.optim.SGD(model.parameters())
    while True:
        try:
            output = model(torch.ones(256, 256, device=DEVICE))
            output.sum().backward()
            kept.append(output.detach())
            optimizer.step()
        except Exception:
            pass
"""


@pytest.fixture(scope="module")
def server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch_memkit.cli", "torch._dynamo"])
    return context


@pytest.fixture
def track(server, tmp_path):
    """Returns the exit status, and what was printed to each stream."""

    def track(code, *options, script="train.py"):
        (tmp_path / "train.py").write_text(textwrap.dedent(code))
        child = f"""
            import os, sys, torch_memkit.cli
            os.chdir({str(tmp_path)!r})
            for number in 1, 2:
                os.dup2(os.open(f"stream{{number}}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
            sys.exit(torch_memkit.cli.main({["track", *options, script]!r}))
        """
        process = server.Process(target=exec, args=(textwrap.dedent(child), {}))
        process.start(), process.join()
        return process.exitcode, (tmp_path / "stream1").read_text(), (tmp_path / "stream2").read_text()

    return track


def test_a_script_sees_what_it_would_under_python(tmp_path):
    code = """
        import atexit, pickle, sys, threading, time, neighbour
        class Own: pass
        def late():
            time.sleep(0.1)
            print(type(pickle.loads(pickle.dumps(Own()))))
        print(__name__, __file__, sys.argv, sys.path[0], __spec__, __package__)
        threading.Thread(target=late).start()
    """
    (folder := tmp_path / "code").mkdir()
    (folder / "train.py").write_text(textwrap.dedent(code)), (folder / "neighbour.py").touch()
    plain, tracked = (
        subprocess.run(
            [sys.executable, *command, "code/train.py", "--steps", "x", "--", "-h"],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            check=True,
            capture_output=True,
            text=True,
        ).stdout
        for command in ([], ["-m", "torch_memkit", "track"])
    )
    assert tracked.startswith(f"{plain}\nPeak on cpu") and "__main__.Own" in plain


@pytest.mark.parametrize(
    ("ending", "status", "error"),
    [
        ("sys.exit()", 0, ""),
        ("sys.exit(3)", 3, ""),
        ("sys.exit('why')", 1, "why\n"),
        ("1 / 0", 1, "ZeroDivisionError: division by zero\n"),
        ("signal.raise_signal(signal.SIGINT)", 130, "KeyboardInterrupt\n"),
        ("signal.raise_signal(signal.SIGTERM)", 128 + signal.SIGTERM, ""),
        ("os.fork() and os.wait()", 0, ""),
    ],
)
def test_it_prints_one_summary_however_the_script_ends(track, ending, status, error):
    listen = "signal.signal(signal.SIGINT, signal.default_int_handler)"  # A shell's background job ignores it.
    result = track(f"import os, signal, sys, torch\n{listen}\ntorch.ones(256)\n{ending}")
    assert result[0] == status and result[1].count("Peak on cpu: 1.0 KiB") == 1
    assert result[2].endswith(error) and "torch_memkit" not in result[2]


@pytest.mark.parametrize(("options", "device"), [([], "cpu"), (["--dry-run", "--gpu", "T4"], "cuda")])
def test_it_stops_after_the_steps_and_writes_the_files(track, tmp_path, options, device):
    pytest.importorskip("plotly")
    code = f"    import os; os.chdir('/'); DEVICE = {device!r}{LOOP}"
    status, output, _ = track(code, *options, "--steps", "5", "--json", "record.json", "--page", "page.html")
    data = json.loads((tmp_path / "record.json").read_text())
    assert status == 0 and len(data["steps"]) == 5 and data["reserved_bytes"] >= data["peak_bytes"] > 0
    leak = data["leaks"][0]
    assert (leak["bytes_per_step"], leak["file"], leak["line"]) == (256 * 1024, str(tmp_path / "train.py"), 7)
    assert "train.py:7" in output and "train.py:7" in (tmp_path / "page.html").read_text()
    assert ("it fits on T4" in output) == bool(options)


@pytest.mark.parametrize(
    ("options", "script", "message"),
    [
        ([], "missing.py", "No such file or directory: 'missing.py'"),
        (["--steps", "0"], "train.py", "not a whole number above 0"),
        (["--gpu", "H100"], "train.py", "--dry-run"),
        (["--dry-run", "--gpu", "X"], "train.py", "no card is known as 'X'"),
        (["--json", "missing/record.json"], "train.py", "cannot write missing/record.json"),
        (["--json", "train.py"], "train.py", "is the script itself"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_runs(track, options, script, message):
    status, output, error = track("print('ran')", *options, script=script)
    assert (status, output) == (2, "") and message in error and "Traceback" not in error
