"""The bytes that are live at each step, while a planner raises and reads long stretches of them."""

import math
from collections.abc import Sequence


class Profile:
    """It is kept in blocks, so that either takes time in proportion to the square root of the number of steps."""

    def __init__(self, live: Sequence[int]) -> None:
        self._size = size = max(math.isqrt(len(live)), 1)
        self._blocks = [list(live[first : first + size]) for first in range(0, len(live), size)]
        self._added = [0] * len(self._blocks)  # To all steps of a block.
        self._peaks = [max(block) for block in self._blocks]  # With what was added.

    def peak(self, first: int, end: int) -> int:
        """Of the steps from `first` to before `end`. Zero if there are none."""
        parts, whole = self._cover(first, end)
        partial = (max(self._blocks[index][steps]) + self._added[index] for index, steps in parts)
        return max([*partial, *self._peaks[whole]], default=0)

    def add(self, first: int, end: int, nbytes: int) -> None:
        parts, whole = self._cover(first, end)
        for index, steps in parts:
            block = self._blocks[index]
            block[steps] = [live + nbytes for live in block[steps]]
            self._peaks[index] = max(block) + self._added[index]
        for totals in (self._added, self._peaks):
            totals[whole] = [total + nbytes for total in totals[whole]]

    def _cover(self, first: int, end: int) -> tuple[list[tuple[int, slice]], slice]:
        """The steps of the first block and of the last, and the blocks between those two."""
        if end <= first:
            return [], slice(0)
        (low, start), (high, last) = divmod(first, self._size), divmod(end - 1, self._size)
        if low == high:
            return [(low, slice(start, last + 1))], slice(0)
        return [(low, slice(start, None)), (high, slice(last + 1))], slice(low + 1, high)
