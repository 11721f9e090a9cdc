"""The composite operators that ask the driver which kernel to use: attention, and recurrent layers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_memkit._cards import Card
from torch_memkit._compat import kernels
from torch_memkit.dry_run._notes import Notes

_ALIGNMENT = 8  # Of heads and of a mask's rows, in elements.
_HALVES = (torch.float16, torch.bfloat16)
_EFFICIENT_TAKES_GROUPS = torch.__version__ >= "2.14"


def for_card(card: Card, notes: Notes) -> dict[Any, Callable[..., Any]]:
    def recurrent(op: Any, *args: Any) -> Any:
        notes.add("cuDNN's recurrent kernels are not modelled, so the figure is that of torch's own, which take less")
        with kernels.without_cudnn():
            return kernels.decomposed(op, *args)

    aten = torch.ops.aten
    layers = [op for each in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu) for op in (each.input, each.data)]
    return {
        aten.scaled_dot_product_attention.default: functools.partial(_attend, card),
        **{op: functools.partial(recurrent, op) for op in layers},
    }


def attention_backend(card: Card, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> str:
    """The first of torch's that is turned on and takes these tensors."""
    major, backends = card.capability[0], torch.backends.cuda
    tensors, width = (query, key, value), query.shape[-1]
    fused = all(
        each.dim() == 4 and each.stride(-1) == 1 and each.numel() and len(each) == len(query) for each in tensors
    )
    fused = fused and (mask is None or mask.stride(-1) == 1)
    is_half, is_aligned = (
        query.dtype in _HALVES and major >= 8,
        not (width % _ALIGNMENT or value.shape[-1] % _ALIGNMENT),
    )
    trains_mask = mask is not None and mask.requires_grad and torch.is_grad_enabled()
    cudnn = fused and backends.cudnn_sdp_enabled() and is_half and is_aligned and not trains_mask
    cudnn = cudnn and width <= (256 if major == 9 else 128) and key.shape[2] > 1
    flash = fused and backends.flash_sdp_enabled() and is_half and mask is None and value.shape[-1] == width <= 256
    flash = flash and (not causal or query.shape[2] == key.shape[2])
    dtypes = (torch.float32, *_HALVES) if major >= 8 else (torch.float32, torch.float16)
    efficient = fused and backends.mem_efficient_sdp_enabled() and query.dtype in dtypes
    efficient = efficient and (query.shape[1] == key.shape[1] or _EFFICIENT_TAKES_GROUPS)
    efficient = efficient and not any(each.shape[-1] * each.itemsize % 16 for each in tensors)
    choices = {"cudnn": cudnn and major in (9, 10), "flash": flash, "efficient": efficient}
    last_resort = "math" if backends.math_sdp_enabled() else "cudnn" if cudnn else None
    chosen = next((name for name, is_usable in choices.items() if is_usable), last_resort)
    if chosen is None:
        raise RuntimeError(f"No available kernel for attention on {card.name}, of those that are turned on.")
    return chosen


def _attend(
    card: Card,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    backend, mask = attention_backend(card, query, key, value, attn_mask, is_causal), attn_mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, query.new_full((), -math.inf))
    tensors = query, key, value
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    if backend == "math":
        return kernels.math_attention(*tensors, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    if backend == "cudnn":
        return kernels.cudnn_attention(*tensors, mask, trains, dropout_p, is_causal, scale=scale)[0]
    if backend == "flash":
        padded = map(_padded, tensors)
        output = kernels.flash_attention(*padded, dropout_p, is_causal, scale=scale or query.shape[-1] ** -0.5)[0]
        return output[..., : query.shape[-1]] if query.shape[-1] % _ALIGNMENT else output
    if mask is not None:
        if any(stride % _ALIGNMENT for stride in mask.stride()[:-1]):
            mask = torch.nn.functional.pad(mask, (0, _ALIGNMENT - mask.shape[-1] % _ALIGNMENT))[..., : mask.shape[-1]]
        mask = mask.expand(*query.shape[:-1], key.shape[2])
    return kernels.efficient_attention(*tensors, mask, trains, dropout_p, is_causal, scale=scale)[0]


def _padded(tensor: Tensor) -> Tensor:
    missing = -tensor.shape[-1] % _ALIGNMENT
    return torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor
