"""For those who work on the C++: python -m tools.cpp {compile-commands,layers,warnings}"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch_memkit._native import build

LAYERS = [
    "torch/bindings",
    "torch/data | torch/deferred | torch/files | torch/fork | torch/streams | torch/tape | torch/tracking",
    "torch/pieces",
    "torch/pool",
    "torch/writes",
    "torch/tiers",
    "torch/dry_run",
    "torch/lazy",
    "torch/meter | torch/pinned",
    "torch/modes",
    "torch/split",
    "torch/ops",
    "torch/*",
    "core",
]


def write_compile_commands() -> int:
    """For clangd and other tools, with a command for each file."""
    root, command = build.SOURCES.parent, [*build.compiler(), *build.compile_flags()]
    files = sorted(map(str, build.SOURCES.rglob("*.cpp")))
    entries = [{"directory": str(root), "file": file, "arguments": [*command, "-c", file]} for file in files]
    partial = root / "compile_commands.partial"
    partial.write_text(json.dumps(entries, indent=1))
    partial.replace(root / "compile_commands.json")
    return 0


def check_warnings() -> int:
    """With the compiler that CXX names."""
    command = [*build.compiler(), *build.compile_flags(), "-Werror", "-fsyntax-only", "-x", "c++", "-"]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda text: subprocess.run(command, input=text, text=True), build.units().values()))
    return int(any(result.returncode for result in results))


def wrong_includes(sources: Path, layers: Sequence[str]) -> list[str]:
    """The layers go from the top down, and `|` parts those that are side by side. A file may include only from below.

    A layer is a folder, a file without its suffix, or the other files that lie directly in a folder, as in `torch/*`.
    """
    depths = {name.strip(): depth for depth, row in enumerate(layers) for name in row.split("|")}

    def layer_of(path: Path) -> str | None:
        names = (path.with_suffix(""), path.parent / "*", *path.parents)
        return next((name.as_posix() for name in names if name.as_posix() in depths), None)

    faults = []
    for file in sorted(path.relative_to(sources) for path in sources.rglob("*") if path.suffix in (".cpp", ".h")):
        if (own := layer_of(file)) is None:
            faults.append(f"{file} is in no layer.")
            continue
        for name in re.findall(r'^#include "(.+)"', (sources / file).read_text("utf-8"), re.M):
            if (other := layer_of(Path(name))) not in (own, None) and depths[other] <= depths[own]:
                faults.append(f"{file} includes {name}, but {other} is not below {own}.")
    return faults


def check_layers() -> int:
    faults = wrong_includes(build.SOURCES, LAYERS)
    print(*faults, sep="\n", end="\n" * bool(faults))
    return int(bool(faults))


if __name__ == "__main__":
    jobs = {"compile-commands": write_compile_commands, "layers": check_layers, "warnings": check_warnings}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    sys.exit(jobs[parser.parse_args().job]())
