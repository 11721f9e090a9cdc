"""How a rule says what its kernel allocates, and in which order."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_memkit._cards import Card
from torch_memkit._native import _C
from torch_memkit.dry_run._calls import Call, Layout, mapped
from torch_memkit.dry_run._notes import Notes


class Memory:
    """Of one call. The results that its rule does not make are made afterwards."""

    def __init__(self, call: Call, results: list[Any], make: Callable[[Any], Any], card: Card, notes: Notes) -> None:
        self.card, self.notes = card, notes
        self.results = list(results)  # Each is a `Layout` until it is made.
        self._device, self._make = call.device, make

    def make(self, *indices: int) -> None:
        """These results, or else all."""
        for index in indices or range(len(self.results)):
            self.results[index] = mapped(Layout, self._make, self.results[index])

    @contextlib.contextmanager
    def holding(self, *sizes: int) -> Iterator[None]:
        blocks = [block(size, self._device) for size in sizes if size]
        yield
        blocks.clear()

    def scratch(self, *sizes: int) -> None:
        """Taken and given back."""
        with self.holding(*sizes):
            pass


Rule = Callable[[Call, Memory], None]


def block(nbytes: int, device: torch.device) -> torch.Tensor:
    return _C.placeholder([nbytes], [1], torch.uint8, device)


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
