"""Run one unchanged script with `python` and with `torch-memkit run`, and compare. Other options go to the script."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

SCRIPT = os.path.relpath(Path(__file__).with_name("fine_tune.py"))
MEMKIT = [sys.executable, "-m", "torch_memkit"]


def outcome(command: list[str]) -> Any:
    """The script's last line, with the process's peak resident size as the kernel has counted it."""
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    assert process.stdout is not None
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{SCRIPT} has failed.")
    return {**json.loads(output.splitlines()[-1]), "resident": usage.ru_maxrss << 10}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="640MiB")
    options, rest = parser.parse_known_args()
    subprocess.run([*MEMKIT, "build"], check=True, stdout=subprocess.DEVNULL)
    ways = {
        "python": [sys.executable],
        f"torch-memkit run --budget {options.budget}": [*MEMKIT, "run", "--budget", options.budget],
    }
    runs = {}
    for way, command in ways.items():
        print(f"\n$ {' '.join([way, SCRIPT, *rest])}", flush=True)
        runs[way] = outcome([*command, SCRIPT, *rest])

    plain, ours = runs.values()
    memory, title = ("reserved", "GPU memory") if plain["reserved"] else ("resident", "whole process")
    print(f"\n{'':<36}{title:>14}{'training':>10}  losses")
    for way, run in runs.items():
        print(f"{way:<36}{run[memory] >> 20:>10} MiB{run['seconds']:>8.1f} s  {run['losses']}")
    checks = {"losses": "losses", "weights and optimizer state": "state"}
    for name, key in checks.items():
        print(f"{name} bit-equal: {'yes' if plain[key] == ours[key] else 'NO'}")
    return 0 if all(plain[key] == ours[key] for key in checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
