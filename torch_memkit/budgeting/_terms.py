"""What a budget of the process asks for, and what has happened under it."""

import collections
import dataclasses
from typing import NamedTuple

import torch


class Terms(NamedTuple):
    limit: int | None  # None for most of what is free when the program first uses the device.
    device: torch.device  # With no index, each GPU has such a budget of its own.
    folder: bytes

    def covers(self, device: torch.device) -> bool:
        return device.type == self.device.type and self.device.index in (None, device.index)


@dataclasses.dataclass(eq=False)
class Totals:
    """In bytes. The limit and the peaks are the highest on any one device."""

    limit: int = 0
    peak: int = 0
    moved: int = 0
    written: int = 0  # To disk.
    extra_flops: int = 0
    # The peaks of what could not move: cells whose address was out, and memory that was no cell.
    exposed: int = 0
    blocks: int = 0
    stuck: dict[str, int] = dataclasses.field(default_factory=dict)  # Of the models' state, by name.
    # The bytes that operators have had outside the device's memory, by their names. Outside any, the name is empty.
    overflowed: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # The bytes of the operands and results of those that have run in tiles.
    tiled: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
