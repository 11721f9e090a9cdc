"""Running the trials in a child process, so that a crash or a hang is a finding, and printing what they found."""

import importlib.metadata
import json
import os
import platform
import select
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

from torch_memkit._native import build

PATIENCE = 120  # Seconds, for one trial on a busy machine.
_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "CUDA_VISIBLE_DEVICES", "CXX", build.CACHE_VARIABLE)
_LONGEST_DETAIL = 12  # Lines.


class Finding(NamedTuple):
    status: str  # "ok", "no" for what this machine lacks, or "FAIL".
    subject: str
    detail: str


def run() -> int:
    """Fails if the extension or a tool does. A machine may lack a GPU, or with a cached build a compiler."""
    print(_versions())
    for name in _SETTINGS:
        if name in os.environ:
            print(_anonymous(f"{name}={os.environ[name]}"))
    failed = []
    for finding in _findings():
        detail = "\n     ".join(finding.detail.strip().splitlines()[:_LONGEST_DETAIL])
        print(_anonymous(f"{finding.status:<3} {finding.subject}: {detail}"), flush=True)
        failed += [finding.subject] if finding.status == "FAIL" else []
    print(f"Failed: {', '.join(failed)}." if failed else "Every tool that ran gave plain torch's results.")
    return 1 if failed else 0


def _versions() -> str:
    try:
        version = importlib.metadata.version("torch-memkit")
    except importlib.metadata.PackageNotFoundError:
        version = "(not installed)"
    system = f"{platform.system()} {platform.release()}, {platform.machine()}, {' '.join(platform.libc_ver())}"
    return f"torch-memkit {version}, torch {torch.__version__}, Python {platform.python_version()}, {system}"


def _anonymous(text: str) -> str:
    return text.replace(os.path.expanduser("~").rstrip("/") + "/", "~/") if os.path.expanduser("~") != "/" else text


def _findings() -> Iterator[Finding]:
    try:
        build.check_toolchain()
        version = subprocess.run([*build.compiler(), "--version"], capture_output=True, text=True, errors="replace")
        yield Finding("ok", "compiler", version.stdout.partition("\n")[0] or shlex.join(build.compiler()))
    except build.BuildError as error:
        yield Finding("no", "compiler", str(error))
    try:
        build.build()
    except build.BuildError as error:
        yield Finding("FAIL", "extension", str(error))
        return
    done, finished = 0, False
    # A failure may leave the process or its device in any state, so the trials after it get a new child.
    while not finished:
        finished = True
        for finding in _from_child(done):
            yield finding
            done += 1
            finished = finding.status != "FAIL" or finding.subject in ("extension", "accelerator", "exit")


def _from_child(skip: int) -> Iterator[Finding]:
    """The child writes each trial's subject before it runs, and its finding afterwards. It stops at a failure."""
    package_folder = str(Path(__file__).parents[2])
    code = "import sys; sys.path.append(sys.argv[1]); from torch_memkit.doctor import _child; _child.main()"
    reading, writing = os.pipe()
    with tempfile.TemporaryFile() as log, open(reading, "rb", buffering=0) as messages:
        command = [sys.executable, "-X", "faulthandler", "-c", code, package_folder, str(writing), str(skip)]
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[writing])
        os.close(writing)
        subject = "extension"
        try:
            while (message := _next_message(child, messages)) is not None:
                if isinstance(message, str):
                    subject = message
                    continue
                yield Finding(*message)
                if message[0] == "FAIL":
                    return
            ending = _ending(child)
        finally:
            child.kill()
            child.wait()
        if ending:
            log.seek(0)
            output = log.read().decode(errors="replace")
            start = output.rfind("Fatal Python error")
            lines = output[start:].splitlines() if start >= 0 else output.splitlines()[-_LONGEST_DETAIL + 1 :]
            yield Finding("FAIL", subject, "\n".join([ending, *filter(None, lines)]))


def _next_message(child: "subprocess.Popen[bytes]", messages: BinaryIO) -> str | list[str] | None:
    """None if the child has ended or hangs. Its own children may keep the pipe open after it."""
    for _ in range(PATIENCE * 10):
        ended = child.poll() is not None
        if select.select([messages], [], [], 0.1)[0]:
            line = messages.readline()
            return json.loads(line) if line else None
        if ended:
            break
    return None


def _ending(child: "subprocess.Popen[bytes]") -> str:
    """What is wrong with the way in which the child has ended, if anything."""
    try:
        status = child.wait(10)
    except subprocess.TimeoutExpired:
        return f"it hung for {PATIENCE} seconds."
    if status < 0:
        return f"the process died of {signal.Signals(-status).name}."
    return f"the process exited with status {status}." if status else ""
