"""Telling the user of operators that were larger than their budget."""

from collections.abc import Mapping

import torch

from torch_memkit._sizes import format_size

_MOST_NAMED = 3


def describe_overflow(sizes: Mapping[str, int], device: torch.device) -> str:
    """`sizes` has the bytes that each operator has had there. Outside any operator, the name is empty."""
    place = "a file" if device.type == "cpu" else "the host's memory"
    return (
        f"Some operators were too large for the budget and ran on {place}, which is slow: {_name_largest(sizes)}. "
        "A larger budget would be quicker."
    )


def describe_tiles(sizes: Mapping[str, int]) -> str:
    return f"Ran in tiles: {_name_largest(sizes)}."


def _name_largest(sizes: Mapping[str, int]) -> str:
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_MOST_NAMED]
    names = ", ".join(f"{name or 'other code'} ({format_size(sizes[name])})" for name in largest)
    return names + (f" and {len(sizes) - _MOST_NAMED} more" if len(sizes) > _MOST_NAMED else "")
