"""`torch-memkit run`, with plain `python` as the oracle."""

import os
import pty
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.support import ROOT
from torch_memkit import cli

RUN = [sys.executable, "-m", "torch_memkit", "run", "--budget", "1MiB"]
TOO_MUCH = "import torch\ntensors = [torch.ones(1 << 14) for _ in range(64)]\n"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


@pytest.fixture
def script(tmp_path):
    def write(code):
        (tmp_path / "job.py").write_text(textwrap.dedent(code))
        return str(tmp_path / "job.py")

    return write


def finished(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **{"cwd": ROOT, **options})


def own_lines(text):
    return [line for line in text.splitlines() if line.startswith("torch-memkit")]


@pytest.mark.parametrize("as_module", [False, True])
def test_a_program_sees_and_does_what_it_would_under_python(script, tmp_path, as_module):
    (tmp_path / "sitecustomize.py").write_text("print('the site has its say')")
    path = script("""
        import os, sys
        print(sys.argv, sys.path, __name__, input(), "torch" in sys.modules, sys.flags.optimize)
        os.environ["OMP_NUM_THREADS"] = "1"
        import torch
        print(torch.get_num_threads(), torch.get_default_dtype(), sys.path)
        raise KeyError("its own")
    """)
    program = [*(["-m", "job"] if as_module else [path]), "--budget", "x", "--", "-m", "a b"]
    options = {"input": "typed\n", "env": {**os.environ, "PYTHONPATH": str(tmp_path)}}
    theirs = finished(sys.executable, "-O", *program, **options)
    ours = finished(sys.executable, "-u", "-Om", *RUN[2:], *program, **options)
    assert ours.stdout == "the site has its say\n" + theirs.stdout  # Once more, for the command itself.
    assert ours.returncode == theirs.returncode == 1
    assert ours.stderr == theirs.stderr + own_lines(ours.stderr)[0] + "\n"


@pytest.mark.parametrize("first", ["", "import torch_memkit\n", "from torch.nn import functional\n"])
def test_the_summary_has_the_peak_and_what_moved(script, first):
    result = finished(*RUN, script(f"{first}{TOO_MUCH}raise SystemExit(7)"))
    (summary,) = own_lines(result.stderr)
    assert result.returncode == 7
    assert "KiB of 1.0 MiB on cpu. Moved 3.1 MiB, wrote 3.1 MiB to disk, and recomputed 0.0 GFLOP." in summary


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_reach_the_program_which_can_still_save(script, tmp_path, number):
    path = script(f"""{TOO_MUCH}import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
try:
    print(flush=True)
    while True:
        sum(tensors)
except KeyboardInterrupt:
    torch.save(tensors, {str(tmp_path / "saved")!r})
    raise
""")
    with subprocess.Popen([*RUN, path], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, cwd=ROOT) as process:
        process.stdout.readline()
        process.send_signal(number)
    assert process.returncode == -number and (tmp_path / "saved").exists() == (number == signal.SIGINT)


@pytest.mark.slow
@pytest.mark.parametrize("command", [[*RUN, *TORCHRUN], [sys.executable, *TORCHRUN, *RUN[1:]]], ids=["around", "in"])
def test_each_rank_has_the_budget(script, command):
    path = script(f"""{TOO_MUCH}
torch.distributed.init_process_group("gloo")
for tensor in tensors[:4]:
    torch.distributed.all_reduce(tensor)
assert sum(tensors)[0] == 68
torch.distributed.destroy_process_group()
""")
    result = finished(*command, path)
    assert result.returncode == 0, result.stderr
    assert all(f"torch-memkit, rank {rank}: Peak" in result.stderr for rank in (0, 1)) and "OVER" not in result.stderr


def test_a_terminal_shows_that_a_pass_is_being_planned(script):
    path = script(f"{TOO_MUCH}torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())(torch.ones(8))")
    ours, theirs = pty.openpty()
    subprocess.run([*RUN, path], stderr=theirs, check=True, cwd=ROOT)
    assert b"planning a pass of Sequential" in os.read(ours, 4096)
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--budget", "six", __file__], "cannot read 'six' as a size"),
        (["missing.py"], "cannot run missing.py"),
        (["--spill-dir", "/proc/self", __file__], "cannot write in the spill_dir"),
        (["--device", "toaster", __file__], "toaster"),
        ([], "give a script"),
        (["-m"], "needs the name of a module"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(os, "execve", None)
    assert cli.main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err
