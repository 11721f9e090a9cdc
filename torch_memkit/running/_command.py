"""Starting a program under a budget.

This process is replaced by a plain `python`, so the program's arguments, input, signals, tracebacks and exit status are
Python's own. The budget travels in the environment, to each Python that the program starts too, where
`startup/sitecustomize.py` takes it up.
"""

import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from torch_memkit.budgeting._budget import read_terms

_STARTUP = Path(__file__).resolve().parent / "startup"
# With one of these, Python would not run the startup module.
_ISOLATING_FLAGS = "-E", "-I", "-S"


def run(
    script: Sequence[str], module: Sequence[str] | None, size: str | None, device: str | None, spill_dir: str | None
) -> NoReturn:
    """`script` or `module` is a name and its arguments. What is wrong with any of this raises before it starts."""
    program = _program(script, module)
    terms = read_terms(size, device, spill_dir)
    settings = {
        "size": terms.limit,
        "device": device,
        "spill_dir": os.fsdecode(terms.folder),
        "prefix": sys.prefix,
        "first_process": os.getpid(),
    }
    paths = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "TORCH_MEMKIT_RUN": json.dumps(settings), "PYTHONPATH": os.pathsep.join(paths)}
    os.execve(sys.executable, [sys.executable, *_python_flags(), *program], environment)


def _program(script: Sequence[str], module: Sequence[str] | None) -> list[str]:
    if module is not None:
        if not module:
            raise ValueError("-m needs the name of a module.")
        return ["-m", *module, *script]  # The parser ends the module's arguments at a "--".
    words = list(script[1:] if script and script[0] == "--" else script)
    if not words:
        raise ValueError("give a script to run, or -m and a module.")
    if words[0] != "-" and not os.path.exists(words[0]):
        raise FileNotFoundError(f"cannot run {words[0]}: there is no such file.")
    return ["--", *words]


def _python_flags() -> list[str]:
    """Those that this Python was started with, such as torchrun's -u."""
    flags = []
    for word in sys.orig_argv[1 : -len(sys.argv)]:
        is_last = re.fullmatch(r"-[a-zA-Z]*[cm]", word)  # As in -m, or -um.
        flags.append(word[:-1] if is_last else word)
        if is_last:
            break
    return [flag for flag in flags if flag not in ("-", *_ISOLATING_FLAGS)]
