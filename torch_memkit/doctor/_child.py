"""The process that runs the trials."""

import functools
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator

import torch

from torch_memkit import _native
from torch_memkit._native import build
from torch_memkit.doctor import _trials


def main() -> None:
    descriptor, skip = map(int, sys.argv[2:])

    def send(message: object) -> None:
        os.write(descriptor, json.dumps(message).encode() + b"\n")

    for index, (subject, trial) in enumerate(_all()):
        if index < skip:
            continue
        send(subject)
        try:
            send(["ok", subject, trial()])
        except _trials.Unavailable as reason:
            send(["no", subject, str(reason)])
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            text = f"{type(error).__name__}: {error}\nat {os.path.basename(place.filename)}:{place.lineno}"
            return send(["FAIL", subject, text])
    send("exit")


def _all() -> Iterator[tuple[str, Callable[[], str]]]:
    yield "extension", _extension
    yield "accelerator", _accelerator
    yield "pinned pool", _trials.pinned_pool
    yield "run", _trials.command
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    for device in filter(None, (torch.device("cpu"), accelerator)):
        for name, trial in _trials.ON_EACH_DEVICE.items():
            yield f"{name} on {device}", functools.partial(trial, device)


def _extension() -> str:
    _native.extension()
    library = build.build()
    return f"{'carried by the wheel' if library == build.carried_path() else 'compiled on this machine'}, {library}"


def _accelerator() -> str:
    built_for = torch.accelerator.current_accelerator()
    if built_for is None:
        raise _trials.Unavailable("this torch is a CPU build. Pinning returns ordinary memory.")
    if not torch.accelerator.is_available():
        raise _trials.Unavailable(f"torch finds no {built_for} device or driver. Pinning returns ordinary memory.")
    if built_for.type != "cuda":
        return f"{torch.accelerator.device_count()} × {built_for}"
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    allocator = torch.cuda.get_allocator_backend()
    return f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}, {runtime}, the {allocator} allocator"
