"""Run one unchanged script with `python` and with `torch-memkit run`, and compare. Other options go to the script."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

SCRIPT = os.path.relpath(Path(__file__).with_name("fine_tune.py"))
MEMKIT = [sys.executable, "-m", "torch_memkit"]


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
        runs[way] = json.loads(subprocess.check_output([*command, SCRIPT, *rest]).splitlines()[-1])

    plain, ours = runs.values()
    print(f"\n{'':<36}{'real memory':>14}{'training':>10}  losses")
    for way, run in runs.items():
        print(f"{way:<36}{run['memory'] >> 20:>10} MiB{run['seconds']:>8.1f} s  {run['losses']}")
    print("Real memory is what the GPU has reserved, or else the growth of the process after its imports.")
    checks = {"losses": "losses", "weights and optimizer state": "state"}
    for name, key in checks.items():
        print(f"{name} bit-equal: {'yes' if plain[key] == ours[key] else 'NO'}")
    return 0 if all(plain[key] == ours[key] for key in checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
