"""What it costs to run an operator again, in FLOPs or their worth.

Nothing is timed, so every rank and every run makes the same plan.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_memkit._compat import autograd

# Small, so that memory traffic chooses among cheap operators and does not buy them with matrix products.
_COST_PER_BYTE = 0.5
_COST_PER_RANDOM_NUMBER = 16
_COST_PER_CALL = 10_000
# Lower than a matrix product costs for each byte of its result, from an inner size of 64 on.
ROUND_TRIP_COST_PER_BYTE = 32

Call = tuple[Sequence[Any], Sequence[torch.Tensor]]


def count_flops(name: str, elements: int, describe: Callable[[], Call]) -> int:
    """By torch's formulas, but for two kinds. Any other operator counts one for each element that it handles."""
    # Torch has none for the CPU's attention, and up to 2.11 those for CUDA's assert that no heads are grouped.
    is_attention = name.startswith("aten::_scaled_dot_product_")
    formula = _attention if is_attention else _FORMULAS.get(name) or autograd.flop_formula(name)
    if formula is None:
        return elements
    arguments, results = describe()
    return int(formula(*arguments, out_val=results[0] if len(results) == 1 else results))


def cost(flops: int, nbytes: int, random_numbers: int) -> int:
    return int(flops + nbytes * _COST_PER_BYTE + random_numbers * _COST_PER_RANDOM_NUMBER + _COST_PER_CALL)


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, out_val: Any) -> int:
    return 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _recurrent(inputs: torch.Tensor, input_weight: torch.Tensor, weight: torch.Tensor, *_: Any, out_val: Any) -> int:
    return 2 * inputs.shape[:-1].numel() * (input_weight.numel() + weight.numel())


_FORMULAS: dict[str, Callable[..., int]] = {"aten::mkldnn_rnn_layer": _recurrent}
