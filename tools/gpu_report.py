"""All that needs a GPU, within a deadline, into one report: python -m tools.gpu_report REPORT

It imports no torch and runs each part in a process of its own. The report is rewritten every second, so it survives a
crash, a hang, and being killed itself. With no GPU it rehearses on the emulator.
"""

import argparse
import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

ROOT = Path(__file__).parent.parent
_LONGEST_OUTPUT = 30_000  # Characters of one part.


@dataclasses.dataclass
class Part:
    name: str
    arguments: Sequence[str]  # For Python.
    limit: float  # Seconds. It gets less if the deadline is nearer.
    is_timed: bool = False
    is_needed: bool = False  # By all that come after it.
    outcome: str = "not run"
    seconds: float = 0
    output: str = ""


def all_parts() -> list[Part]:
    """The limits are about twice what a part should take on 16 cores."""
    cuda = ["-m", "tests.cuda_emulator"]
    workers = str(min(4, len(os.sched_getaffinity(0))))
    pytest = [*cuda, "-m", "pytest", "-v", "-n", workers, "--dist=worksteal", "--tb=short", "--timeout=120"]
    return [
        Part("Build", ["-m", "torch_memkit", "build"], 300, is_needed=True),
        Part("Doctor", [*cuda, "-m", "torch_memkit", "doctor"], 90),
        Part("Real models", [*pytest, "tests/cuda/models"], 120),
        Part("CUDA tests", [*pytest, "tests/cuda", "--ignore=tests/cuda/models"], 240),
        Part("Benchmark: run", [*cuda, "-m", "benchmarks.run", "--fill"], 240, is_timed=True),
        *(
            Part(f"Benchmark: {name}", [*cuda, "-m", f"benchmarks.{name}"], limit, is_timed=True)
            for name, limit in (("gpu_training", 120), ("link", 420), ("transfer", 45), ("pinned", 90), ("loader", 120))
        ),
    ]


def run(part: Part, limit: float, report: Callable[[], None]) -> None:
    environment = {**os.environ, "MEMKIT_REQUIRE_CUDA": "1", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    if part.is_timed:
        environment["CUDA_EMULATOR_UNCHECKED"] = "1"
    part.outcome, start = "cut off while running", time.monotonic()
    with tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-X", "faulthandler", *part.arguments]
        child = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(1)
                part.seconds, part.output = time.monotonic() - start, Path(log.name).read_text(errors="replace")
                report()
                if child.returncode is not None or part.seconds >= limit:
                    break
        finally:
            status = child.returncode
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    if status is None:
        part.outcome = "timed out"
    else:
        part.outcome = f"died of {signal.Signals(-status).name}" if status < 0 else "failed" if status else "passed"


def write(parts: Sequence[Part], path: Path) -> None:
    lines = ["# torch-memkit on a GPU", "", "The doctor's part names the device. No time from the emulator counts.", ""]
    lines += ["| Part | Outcome | Seconds |", "|---|---|---|"]
    lines += [f"| {part.name} | {part.outcome} | {part.seconds:.0f} |" for part in parts]
    for part in parts:
        # Pytest names each test as it starts and as it ends. The last few lines show where a hang was.
        output = part.output.splitlines()
        kept = [line for line in output[:-10] if line and "PASSED" not in line and not line.startswith("tests/")]
        text = "\n".join(f"    {line}" for line in kept + output[-10:])
        lines += ["", f"## {part.name}", "", text[-_LONGEST_OUTPUT:]] if text else []
    partial = path.with_name(path.name + ".partial")
    partial.write_text("\n".join(lines) + "\n")
    partial.replace(path)


def run_all(parts: Sequence[Part], path: Path, seconds: float, stretch: float = 1) -> bool:
    deadline = time.monotonic() + seconds * stretch
    path.parent.mkdir(parents=True, exist_ok=True)
    for part in parts:
        if (left := deadline - time.monotonic()) > 1:
            run(part, min(part.limit * stretch, left), lambda: write(parts, path))
        write(parts, path)
        print(f"{part.name}: {part.outcome}, {part.seconds:.0f} s", flush=True)
        if part.is_needed and part.outcome != "passed":
            break
    print(f"The report is {path}")
    return all(part.outcome == "passed" for part in parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--stretch", type=float, default=1, help="multiplies every time limit, for a smaller machine")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    sys.exit(not run_all(all_parts(), options.report, 570, options.stretch))
