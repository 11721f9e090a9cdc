"""From the command to a script's first step, as a newcomer has it: python -m benchmarks.start

The wheel is installed outside the checkout. Each run has no compiler, and an empty cache.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import interleaved_medians, print_table
from tools.wheel import build_wheel, run_module
from torch_memkit._native import build

FIRST_STEP = """
import torch

model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
optimizer = torch.optim.AdamW(model.parameters())
model(torch.randn(32, 512)).sum().backward()
optimizer.step()
"""


def install_wheel(folder: Path) -> None:
    wheel = build_wheel(folder / "dist", [build.Torch.installed().release])
    options = "-q", "--no-deps", "--compile-bytecode", "--python", sys.executable, "--target", folder / "site"
    run_module("uv", "pip", "install", *options, wheel)
    (folder / "script.py").write_text(FIRST_STEP)


def run_without_compiler(folder: Path, *arguments: str) -> str:
    with tempfile.TemporaryDirectory() as cache:
        own = {"PYTHONPATH": str(folder / "site"), "CXX": "no-such-compiler", build.CACHE_VARIABLE: cache}
        result = subprocess.run(
            [sys.executable, *arguments], cwd=folder, env=os.environ | own, capture_output=True, text=True
        )
    if result.returncode != 0:
        raise RuntimeError(result.stdout + result.stderr)
    return result.stdout + result.stderr


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        install_wheel(folder := Path(name))
        ways = {"python": [], "run": ["-m", "torch_memkit", "run"]}
        ways["run --budget 16MiB"] = [*ways["run"], "--budget=16MiB"]
        works = {way: lambda a=a: run_without_compiler(folder, *a, "script.py") for way, a in ways.items()}
        times = interleaved_medians(works, rounds=3)
    rows = [(f"`{way}`", f"{time:.1f}", f"{time - times['python']:+.1f}") for way, time in times.items()]
    print_table("To the end of the first step", ("Command", "Seconds", "Over plain"), rows)


if __name__ == "__main__":
    main()
