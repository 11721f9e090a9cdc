"""Run benchmarks, and write their tables into the manual: python -m benchmarks [NAME...]"""

import argparse
import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import torch

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
NAMES = [
    "run",
    "overflow",
    "card",
    "libraries",
    "start",
    "lazy",
    "weights",
    "loading",
    "pinned",
    "loader",
    "share",
    "transfer",
    "gpu_training",
    "fit",
    "link",
    "disk",
    "scaling",
    "budgets",
    "checkpoint",
    "logits",
    "together",
    "schedule",
    "replay",
    "tracking",
    "dry_run",
]
# These need options.
MODULES = {
    "card": ["benchmarks.run", "--card"],
    "libraries": ["benchmarks.run", "--libraries"],
    "disk": ["benchmarks.disk", "--ballast"],
}
NEED_CUDA = {"pinned", "loader", "together", "link"}
# The emulator's race check would add to the CPU time that these measure.
UNCHECKED = {**os.environ, "CUDA_EMULATOR_UNCHECKED": "1"}


def machine() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "accelerate"))
    cores = f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else os.uname().machine}"
    return f"{cores}, {psutil.virtual_memory().total / 2**30:.0f} GiB, {gpu}; {', '.join(versions)}"


def section(name: str) -> str:
    """What the benchmark prints, under its command and the machine."""
    module = MODULES.get(name, [f"benchmarks.{name}"])
    arguments = [*(["-m", "tests.cuda_emulator"] if name in NEED_CUDA else []), "-m", *module]
    tables = subprocess.run(
        [sys.executable, *arguments], env=UNCHECKED, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    mark = " **Emulator figures.**" if name in NEED_CUDA and not torch.cuda.is_available() else ""
    return f"`python {' '.join(arguments)}` on {machine()}.{mark}\n\n{tables.strip()}"


def replace_section(page: Path, name: str, text: str) -> None:
    opening, closing = f"<!-- {name} -->\n", f"<!-- /{name} -->\n"
    old = page.read_text()
    partial = page.with_suffix(".partial")
    partial.write_text(f"{old[: old.index(opening)]}{opening}{text}\n{old[old.index(closing) :]}")
    partial.replace(page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; by default all")
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"no benchmark is called {min(unknown)!r}. Choose from {', '.join(NAMES)}.")
    for name in names:
        print(f"\n## {name}\n", flush=True)
        text = section(name)
        print(text, flush=True)
        replace_section(PAGE, name, text)


if __name__ == "__main__":
    main()
