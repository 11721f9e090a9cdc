"""`budget`, and the handle that it returns."""

import os

import torch
from typing_extensions import Self

from torch_memkit import _supported
from torch_memkit._device import Device
from torch_memkit._sizes import Size, format_size, parse_size
from torch_memkit.budgeting import _process
from torch_memkit.budgeting._terms import Terms, Totals
from torch_memkit.fitting._defaults import spill_folder
from torch_memkit.fitting._overflow import describe_overflow, describe_tiles

# Memory that cannot move is named once it takes this part of the budget.
_WORTH_NAMING = 16


def budget(
    size: Size | None = None, *, device: Device | None = None, spill_dir: str | os.PathLike[str] | None = None
) -> "Budget":
    """From this call on, the tensors that the process makes on `device`, on any thread, take at most `size`.

    By default that is most of what is free, on the GPU if there is one. What leaves the CPU, or is too much for the
    host, waits in files under `spill_dir`. The result also serves as a `with` block.
    """
    terms = read_terms(size, device, spill_dir)
    return Budget(terms, _process.begin(terms))


def read_terms(size: Size | None, device: Device | None, spill_dir: str | os.PathLike[str] | None) -> Terms:
    """Raises if there cannot be such a budget. It starts no CUDA."""
    limit = None if size is None else parse_size(size)
    if limit == 0:
        raise ValueError("a budget of 0 bytes has no room for any tensor.")
    place = _place(device)
    _supported.require("budget")
    return Terms(limit, place, spill_folder(spill_dir))


def _place(device: Device | None) -> torch.device:
    """Counting GPUs asks NVML, so the program can still choose among them, and fork."""
    if device is None:
        return torch.device("cuda" if torch.cuda.device_count() else "cpu")
    place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if place.type == "cpu":
        return torch.device("cpu")
    if place.type != "cuda" or (place.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"a budget can be for the CPU or an available CUDA device, not for {place}.")
    return place


class Budget:
    """Counts from its beginning until now, or until its end. Print it for a summary."""

    def __init__(self, terms: Terms, totals: Totals) -> None:
        self._terms, self._totals = terms, totals

    @property
    def peak_bytes(self) -> int:
        """The most that its tensors and their kernels have taken at once, on any one device."""
        return self._current().peak

    @property
    def moved_bytes(self) -> int:
        """All that has left the device or come back to it."""
        return self._current().moved

    @property
    def extra_flops(self) -> int:
        """All that has been spent on recomputing."""
        return self._current().extra_flops

    def remove(self) -> None:
        """End the budget. Nothing comes back at once: a tensor that is away returns when it is read."""
        _process.end(self._totals)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        totals = self._current()
        if not totals.peak and not totals.overflowed:
            return f"No tensor was made on {self._terms.device}."
        peak, limit = format_size(totals.peak), format_size(totals.limit)
        lines = [
            f"Peak {peak} {'of' if totals.peak <= totals.limit else 'OVER'} {limit} on {self._terms.device}. "
            f"Moved {format_size(totals.moved)}, wrote {format_size(totals.written)} to disk, "
            f"and recomputed {totals.extra_flops / 1e9:,.1f} GFLOP."
        ]
        if totals.tiled:
            lines.append(describe_tiles(totals.tiled))
        if totals.overflowed:
            lines.append(describe_overflow(totals.overflowed, self._terms.device))
        if totals.exposed > totals.limit // _WORTH_NAMING:
            names = sorted(totals.stuck, key=totals.stuck.__getitem__, reverse=True)[:3]
            lines.append(
                f"Could not move: {format_size(totals.exposed)} whose addresses other code had, as arrays and CUDA "
                f"graphs do{', such as ' + ', '.join(names) if names else ''}."
            )
        if totals.blocks > totals.limit // _WORTH_NAMING:
            lines.append(
                f"Could not move: {format_size(totals.blocks)} of sparse, resized or tiny tensors, and bare storages."
            )
        return "\n".join(lines)

    def _current(self) -> Totals:
        _process.update_totals()
        return self._totals
