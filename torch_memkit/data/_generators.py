"""The global random number generators, which a loader and a training step may both draw from."""

import ctypes
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

DEVICE = "the device's"
States = dict[str, Any]  # By the generator's name. They can be compared.


class _Access(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def states(device: torch.device) -> States:
    return {name: access.get() for name, access in _generators(device).items()}


def set_states(device: torch.device, wanted: States) -> None:
    for name, state in wanted.items():
        _generators(device)[name].set(state)


def moved_since(before: States, device: torch.device) -> States:
    """The present states of the generators that have moved."""
    return {name: state for name, state in states(device).items() if state != before.get(name, state)}


def _generators(device: torch.device) -> dict[str, _Access]:
    found = {
        "torch's": _Access(
            lambda: _bytes_of(torch.get_rng_state()),
            lambda state: torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        ),
        "Python's": _Access(random.getstate, random.setstate),
    }
    if numpy := sys.modules.get("numpy.random"):
        found["NumPy's"] = _Access(
            lambda: pickle.dumps(numpy.get_state()), lambda state: numpy.set_state(pickle.loads(state))
        )
    if device.type == "cuda":
        torch.cuda.init()
        generator = torch.cuda.default_generators[device.index]
        found[DEVICE] = _Access(generator.get_offset, generator.set_offset)
    return found


def _bytes_of(state: torch.Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.nbytes)
