"""Tensors that a call makes for its backward pass and does not return: dropout's mask, a norm's statistics.

Made-up values would send gradients to infinity within a few layers. So such a call runs under autograd, as it did when
it was recorded, and what autograd saves is kept. That also makes it choose the kernels that it chose then.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_memkit.trace._values import Storage

# Torch has no gradient for these, or takes a slower kernel to provide one.
_CONSTANT = {"running_mean", "running_var", "attn_mask", "attn_bias", "target", "pos_weight", "noise"}


def run_and_keep(name: str, function: Callable[..., Any], arguments: dict[str, Any]) -> tuple[Any, list[torch.Tensor]]:
    """The result, and what autograd saved."""
    is_loss = "loss" in name or "entropy" in name
    for key, value in arguments.items():
        if key not in _CONSTANT and not (is_loss and key == "weight"):
            for tensor in tensors_in(value):
                tensor.requires_grad_(tensor.is_floating_point())
    saved: list[torch.Tensor] = []
    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: _):
            result = function(**arguments)
        return result, saved.copy()
    finally:
        saved.clear()  # The graph holds the hook, and so this list, which holds the graph.


def match(wanted: Sequence[Storage], saved: list[torch.Tensor], others: Any) -> dict[Storage, torch.Tensor]:
    """Pair them by dtype and size, in order. Those that share memory with `others` are accounted for already."""
    seen = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(others) if tensor.layout == torch.strided}
    alike: dict[tuple[torch.dtype, int], deque[torch.Tensor]] = defaultdict(deque)
    for tensor in saved:
        if tensor.layout == torch.strided and (memory := tensor.untyped_storage()).data_ptr() not in seen:
            seen.add(memory.data_ptr())
            alike[tensor.dtype, memory.nbytes()].append(tensor)
    return {storage: queue.popleft() for storage in wanted if (queue := alike[storage.dtypes[0], storage.size])}


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []
