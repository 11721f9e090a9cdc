"""Made-up choices, such as the experts that a router picks for each token.

Taken at its upper bound, each expert would get every token. So the indices that `topk` and its like would find are
made up evenly spread, as a balanced router's are. The integers and masks that follow from those are computed, larger
ones too, and the shapes that depend on them add up as they do in the real run.
"""

import math

import torch

from torch_memkit._native import _C
from torch_memkit.dry_run._calls import Call, Layout, instances
from torch_memkit.dry_run._values import BORN, CHOSEN, MADE_UP, has, is_small, on_host

NOTE = "A shape depends on choices such as a router's, which were taken to be spread evenly"

# Each has its indices as its last result.
_CHOOSERS = ("topk", "sort", "argmax", "argmin", "max", "min")
# A mask for 65,536 tokens, 8 choices and 128 experts.
_MOST_ELEMENTS = 1 << 26


def makes_choices(call: Call) -> bool:
    if call.name not in _CHOOSERS or call.get("dim") is None or call.written:
        return False
    return call["self"].dim() > 0 and has(call["self"], MADE_UP) and not has(call["self"], CHOSEN)


def spread(call: Call, indices: torch.Tensor) -> None:
    """Each row goes on choosing where the row before it stopped."""
    if not is_small(indices.shape, indices.dtype) or not indices.numel():
        return
    scores, chosen = call["self"], on_host(indices)
    by_row = (chosen if chosen.dim() == scores.dim() else chosen.unsqueeze(call["dim"])).movedim(call["dim"], -1)
    options, each = scores.shape[call["dim"]], by_row.shape[-1]
    # A sort names every option in each row, so there the rows differ in their first.
    starts = torch.arange(by_row.numel() // each, device="cpu")[:, None] * (each if each < options else 1)
    by_row.copy_(((starts + torch.arange(each, device="cpu")) % options).view(by_row.shape))
    _C.add_flags(indices, CHOSEN)


def follows_from_choices(call: Call, results: list[object]) -> bool:
    """Whether it can be computed from choices and real values. A made-up tensor that it writes counts as zeros."""

    def can_hold(each: torch.Tensor | Layout) -> bool:
        return not (each.dtype.is_floating_point or each.dtype.is_complex) and math.prod(each.shape) <= _MOST_ELEMENTS

    if not any(has(tensor, CHOSEN) for tensor in call.tensors) or not all(has(each, BORN) for each in call.written):
        return False
    read = [tensor for tensor in call.tensors if not any(tensor is each for each in call.written)]
    return all(map(has_values, read)) and all(map(can_hold, [*call.tensors, *instances(Layout, results)]))


def has_values(tensor: torch.Tensor) -> bool:
    """Real ones, or ones that follow from choices."""
    return has(tensor, CHOSEN) or not has(tensor, MADE_UP)
