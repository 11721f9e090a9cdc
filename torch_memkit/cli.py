"""The `torch-memkit` command."""

import argparse
import dataclasses
import importlib.metadata
import json
import platform
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

import torch_memkit as memkit
from torch_memkit import _native, trace
from torch_memkit._native import build
from torch_memkit.trace._report import printable
from torch_memkit.trace._supervisor import supervised


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torch-memkit", description="Tensor memory utilities for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("build", help="compile the C++ extension for the installed torch").set_defaults(run=_build)
    commands.add_parser("doctor", help="say what works on this machine, and why not").set_defaults(run=_doctor)
    replay = commands.add_parser("replay", help="run a PyTorch execution trace, and report its memory and time")
    replay.set_defaults(run=_replay)
    replay.add_argument("trace", metavar="TRACE", help="a .json or .json.gz file. {rank} stands for the process's rank")
    replay.add_argument("--lazy", action="store_true", help="allocate each storage at its first use")
    replay.add_argument("--recycle", action="store_true", help="free each storage after its last use")
    replay.add_argument("--device", metavar="D", help="default: the kind that was recorded if it is here, else cpu")
    replay.add_argument("--iterations", metavar="N", type=int, default=1, help="times to run the trace (default: 1)")
    replay.add_argument("--json", dest="as_json", action="store_true", help="print the report as one line of JSON")
    options = vars(parser.parse_args(argv))
    run = options.pop("run")
    if run is _replay:
        options["own_process"] = argv is None
    status: int = run(**options)
    return status


def _replay(as_json: bool, own_process: bool, **options: Any) -> int:
    def work() -> int:
        report = trace.replay(**options)
        # One write, so that the reports of several ranks do not mix.
        sys.stdout.write(f"{json.dumps(dataclasses.asdict(report)) if as_json else report}\n")
        return 0

    try:
        return supervised(work) if own_process else work()
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        message = "\n".join(map(printable, str(error).split("\n"))) or "out of memory while reading the trace."
        print(f"torch-memkit: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _build() -> int:
    try:
        library = build.build()
        _native.extension()
    except build.BuildError as error:
        print(f"torch-memkit: {error}", file=sys.stderr)
        return 1
    print(library)
    return 0


def _doctor() -> int:
    """Fails only if the extension does: a machine with no GPU, or with a cached build and no compiler, is in order."""
    try:
        version = importlib.metadata.version("torch-memkit")
    except importlib.metadata.PackageNotFoundError:
        version = "(not installed)"
    print(
        f"torch-memkit {version}, torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}"
    )
    _report("compiler", _check_compiler)
    working = _report("extension", _check_extension) and _report("lazy tensors", _check_lazy)
    _report("accelerator", _check_accelerator)
    _report("pinned pool", _check_pool)
    return 0 if working else 1


def _report(subject: str, check: Callable[[], str]) -> bool:
    try:
        working, detail = True, check()
    except RuntimeError as error:
        working, detail = False, str(error)
    print(f"{'ok' if working else 'no':<3} {subject}: {detail}", flush=True)
    return working


def _check_compiler() -> str:
    build.check_toolchain()
    return shlex.join(build.compiler())


def _check_extension() -> str:
    _native.extension()
    return str(build.library_path())


def _check_lazy() -> str:
    expected = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    with memkit.lazy_alloc():
        tensor = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    if not (memkit.is_lazy(tensor) and torch.equal(tensor, expected)):
        raise RuntimeError("a lazy random tensor was made at once, or differs from the eager one.")
    return "a random tensor was born late, with eager's bits"


def _check_accelerator() -> str:
    built_for = torch.accelerator.current_accelerator()
    if built_for is None:
        raise RuntimeError("this torch is a CPU build. Pinning returns ordinary memory, and stream calls do nothing.")
    if not torch.accelerator.is_available():
        raise RuntimeError(f"torch finds no {built_for} device or driver. Pinning returns ordinary memory.")
    return f"{torch.accelerator.device_count()} × {built_for}"


def _check_pool() -> str:
    if not torch.cuda.is_available():
        raise RuntimeError("it needs a CUDA device.")
    tensor = memkit.empty(1024, pin_memory=True)
    if not tensor.is_pinned() or memkit.pinned.stats()["active_requests.current"] == 0:
        raise RuntimeError("the driver refuses to register memory, so torch's own allocator serves pinned tensors.")
    return "a tensor was pinned from it"
