"""What it costs to run an operator again, in FLOPs or their worth.

Nothing is timed, so every rank and every run makes the same plan.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from torch_memkit import _cards
from torch_memkit._compat import autograd
from torch_memkit._native.records import RecordedCall
from torch_memkit.pinned._pool import share_for_offloading
from torch_memkit.step._graph import Op


class Prices(NamedTuple):
    """In the FLOPs of a matrix product that would take as long."""

    byte: int
    random_number: int
    call: int
    copied_byte: int  # One way, across the link.
    filed_byte: int  # The same, to a disk.


# A CPU draws its random numbers one at a time. An accelerator's are as quick as its memory.
_RANDOM_NUMBER_ON_THE_CPU, _RANDOM_NUMBER_ON_AN_ACCELERATOR = 400, 16
# Launches run ahead of the kernels, so a call costs only enough to prefer fewer.
_CALL = 100_000
# For copies that run behind the operators. A matrix product costs more for each byte, from an inner size of 64 on.
HIDDEN_ROUND_TRIP_COST_PER_BYTE = 32


def prices_on(device: torch.device) -> Prices:
    rates = _cards.rates_of(device)
    random_number = _RANDOM_NUMBER_ON_THE_CPU if device.type == "cpu" else _RANDOM_NUMBER_ON_AN_ACCELERATOR
    byte, copied, filed = (round(rates.flops / rate) for rate in (rates.memory, rates.link, rates.disk))
    return Prices(byte, random_number, _CALL, copied, filed)


def count_flops(name: str, elements: int, describe: Callable[[], RecordedCall]) -> int:
    """By torch's formulas, but for two kinds. Any other operator counts one for each element that it handles."""
    # Torch has none for the CPU's attention, and up to 2.11 those for CUDA's assert that no heads are grouped.
    is_attention = name.startswith("aten::_scaled_dot_product_")
    formula = _FORMULAS.get("attention" if is_attention else name) or autograd.flop_formula(name)
    if formula is None:
        return elements
    call = describe()
    return int(formula(*call.arguments, out_val=call.results[0] if len(call.results) == 1 else call.results))


def cost(prices: Prices, flops: int, nbytes: int, random_numbers: int) -> int:
    return flops + nbytes * prices.byte + random_numbers * prices.random_number + prices.call


def move_cost(device: torch.device, nbytes: int, state_bytes: int) -> int:
    """One way, between the device and where so much state waits. What pinned memory cannot hold is on a disk."""
    prices = prices_on(device)
    filed = nbytes * max(state_bytes - share_for_offloading(), 0) // max(state_bytes, 1)
    return max(nbytes * prices.copied_byte, filed * prices.filed_byte)


class Link(NamedTuple):
    """What a pass can expect of the way to pinned memory."""

    byte: int  # The price of a byte that the kernels wait for.
    is_free: bool = True  # If state passes through it all the time, no other copy is hidden.


def hidden_copies(
    device: torch.device, link: Link, sizes: Mapping[int, int], costs: Mapping[int, int], forward: Iterable[Op]
) -> set[int]:
    """Of values with these sizes and costs, the dearest for their size, as many as can be copied during the pass."""
    rates = _cards.rates_of(device)
    duration = sum(max(round(rates.flops / rates.launches), op.cost) for op in forward)
    room, hidden = duration // link.byte * link.is_free, set()
    for value in sorted(sizes, key=lambda value: -costs[value] / max(sizes[value], 1)):
        if sizes[value] <= room:
            room -= sizes[value]
            hidden.add(value)
    return hidden


def copy_cost(link: Link, nbytes: int, *, hidden: bool) -> int:
    """One way."""
    return nbytes * (HIDDEN_ROUND_TRIP_COST_PER_BYTE // 2 if hidden else link.byte)


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, out_val: Any) -> int:
    return 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _recurrent(inputs: torch.Tensor, input_weight: torch.Tensor, weight: torch.Tensor, *_: Any, out_val: Any) -> int:
    return 2 * inputs.shape[:-1].numel() * (input_weight.numel() + weight.numel())


_FORMULAS: dict[str, Callable[..., int]] = {"attention": _attention, "aten::mkldnn_rnn_layer": _recurrent}
