"""The `torch-memkit` command."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from typing import Any

from torch_memkit import _native, doctor
from torch_memkit._native import build


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torch-memkit", description="Tensor memory utilities for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("build", help="compile the C++ extension for the installed torch").set_defaults(run=_build)
    commands.add_parser("doctor", help="run each tool against plain torch, here").set_defaults(run=doctor.run)
    about = "run a Python program within a budget of memory, unchanged"
    within = commands.add_parser("run", help=about, description=about, allow_abbrev=False)
    within.usage = "%(prog)s [-h] [--budget SIZE] [--device D] [--spill-dir DIR] (SCRIPT | -m MODULE) [ARG...]"
    within.set_defaults(run=_run)
    within.add_argument("--budget", dest="size", metavar="SIZE", help="such as 6GiB (default: most of what is free)")
    within.add_argument("--device", metavar="D", help="default: the GPU if there is one, else cpu")
    within.add_argument("--spill-dir", metavar="DIR", help="for what leaves memory (default: the temporary folder)")
    within.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module, then its own arguments")
    within.add_argument("script", metavar="SCRIPT", nargs=argparse.REMAINDER, help="the script, then its own arguments")
    replay = commands.add_parser("replay", help="run a PyTorch execution trace, and report its memory and time")
    replay.set_defaults(run=_replay)
    replay.add_argument("trace", metavar="TRACE", help="a .json or .json.gz file. {rank} stands for the process's rank")
    replay.add_argument("--lazy", action="store_true", help="allocate each storage at its first use")
    replay.add_argument("--recycle", action="store_true", help="free each storage after its last use")
    replay.add_argument("--device", metavar="D", help="default: the kind that was recorded if it is here, else cpu")
    replay.add_argument("--iterations", metavar="N", type=int, default=1, help="times to run the trace (default: 1)")
    replay.add_argument("--json", dest="as_json", action="store_true", help="print the report as one line of JSON")
    about = "run a Python script, and report its peak and its leaks"
    track = commands.add_parser("track", help=about, description=about, allow_abbrev=False)
    track.usage = "%(prog)s [-h] [--dry-run] [--gpu NAME] [--steps N] [--page FILE] [--json FILE] SCRIPT [ARG...]"
    track.set_defaults(run=_track)
    track.add_argument("--dry-run", action="store_true", help="take no memory, compute nothing, and need no GPU")
    track.add_argument("--gpu", metavar="NAME", help='the card that a dry run models, such as "H100" or "RTX 3060"')
    track.add_argument("--steps", metavar="N", type=_positive, help="stop after N optimizer steps")
    track.add_argument("--page", metavar="FILE", help="write the timeline as a web page")
    track.add_argument("--json", dest="data", metavar="FILE", help="write the record as JSON")
    track.add_argument("command", metavar="SCRIPT", nargs=argparse.PARSER, help="the script, then its own arguments")
    options = vars(parser.parse_args(argv))
    run = options.pop("run")
    if run is _replay:
        options["own_process"] = argv is None
    status: int = run(**options)
    return status


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _run(**options: Any) -> int:
    from torch_memkit.running import _command

    try:
        _command.run(**options)
    except (ValueError, OSError, RuntimeError) as error:
        print(f"torch-memkit: {error}", file=sys.stderr)
        return 2


def _track(**options: Any) -> int:
    from torch_memkit.tracking import _command

    try:
        return _command.run(**options)
    except (ValueError, OSError, RuntimeError, ImportError) as error:
        print(f"torch-memkit: {error}", file=sys.stderr)
        return 2


def _replay(as_json: bool, own_process: bool, **options: Any) -> int:
    # Not at the top, so that `doctor` still runs if these cannot be imported with the installed torch.
    from torch_memkit import trace
    from torch_memkit.trace._report import printable
    from torch_memkit.trace._supervisor import supervised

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
