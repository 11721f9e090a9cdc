"""For those who work on the C++: python -m tools.cpp {compile-commands,warnings}"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from torch_memkit._native import build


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


if __name__ == "__main__":
    jobs = {"compile-commands": write_compile_commands, "warnings": check_warnings}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    sys.exit(jobs[parser.parse_args().job]())
