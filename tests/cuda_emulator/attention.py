"""Stand-ins for the three kinds of fused attention, with the real kernels' results: shapes, dtypes and devices.

Torch's own code chooses among them, as it would on an H100.
"""

import math

import torch

from tests.cuda_emulator.kernels import OnHost, aten, draw_seed, gradients


def _attend(query, key, value, bias, dropout, causal, scale, seed):
    """The output, laid out with the sequence before the heads, and the logsumexp."""
    key, value = (tensor.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = query.float() @ key.mT * (scale or query.shape[-1] ** -0.5)
    if bias is not None:
        scores = scores + bias
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    weights = aten._safe_softmax(scores, -1)
    if dropout:
        kept = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed))) >= dropout
        weights = weights * kept / (1 - dropout)
    return (weights @ value).to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2), scores.logsumexp(-1)


def _forward(query, key, value, bias, dropout, causal, scale):
    seed = torch.tensor(draw_seed() if dropout else 0)
    return *_attend(query, key, value, bias, dropout, causal, scale, seed), seed


def _backward(gradient, tensors, bias, dropout, causal, scale, seed):
    """The gradients of `tensors`, which are the query, key and value, and the bias if it needs one."""

    def attend(query, key, value, bias=bias):
        return _attend(query, key, value, bias, dropout, causal, scale, seed)

    return gradients(attend, tensors, [gradient])


def flash(query, key, value, dropout=0.0, causal=False, debug=False, *, scale=None):
    output, logsumexp, seed = _forward(query, key, value, None, dropout, causal, scale)
    state, unused = torch.stack([seed, seed * 0]).view(torch.uint64), torch.zeros((), dtype=torch.uint64)
    return output, logsumexp, None, None, query.shape[2], key.shape[2], state, unused, query.new_empty(0)


def flash_backward(gradient, query, key, value, *saved, scale=None):
    dropout, causal, state, _ = saved[-4:]
    return _backward(gradient, [query, key, value], None, dropout, causal, scale, state.view(torch.int64)[0])


def efficient(query, key, value, bias, wants_logsumexp, dropout=0.0, causal=False, *, scale=None):
    output, logsumexp, seed = _forward(query, key, value, bias, dropout, causal, scale)
    padded = torch.nn.functional.pad(logsumexp, (0, -query.shape[2] % 32))
    return output, padded if wants_logsumexp else padded[..., :0], OnHost(seed), OnHost(seed * 0)


def efficient_backward(gradient, query, key, value, bias, _, __, seed, ___, dropout, wanted, causal=False, scale=None):
    tensors = [query, key, value, bias] if bias is not None and wanted[3] else [query, key, value]
    return (*_backward(gradient, tensors, bias, dropout, causal, scale, seed), None)[:4]


def cudnn(query, key, value, bias, wants_logsumexp, dropout=0.0, causal=False, debug=False, *, scale=None):
    output, logsumexp, seed = _forward(query, key, value, bias, dropout, causal, scale)
    logsumexp = logsumexp.unsqueeze(-1) if wants_logsumexp else None
    return output, logsumexp, None, None, query.shape[2], key.shape[2], seed, seed * 0, None


def cudnn_backward(gradient, query, key, value, _, __, seed, ___, bias, *rest, scale=None):
    return _backward(gradient, [query, key, value], bias, *rest[-2:], scale, seed)


STAND_INS = {
    aten._scaled_dot_product_flash_attention.default: flash,
    aten._scaled_dot_product_flash_attention_backward.default: flash_backward,
    aten._scaled_dot_product_efficient_attention.default: efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: efficient_backward,
    aten._scaled_dot_product_cudnn_attention.default: cudnn,
    aten._scaled_dot_product_cudnn_attention_backward.default: cudnn_backward,
}
