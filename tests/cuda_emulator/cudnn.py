"""Stand-ins for cuDNN's convolutions, batch norm and RNNs, with the real kernels' results and their hidden state."""

import functools
import threading

import torch

from tests.cuda_emulator.controls import count
from tests.cuda_emulator.kernels import aten, draw_seed, gradients, seeded

SEARCH_BYTES = 64 << 20
_RNNS = (aten.rnn_relu, aten.rnn_tanh, aten.lstm, aten.gru)  # By cuDNN's mode.

_chosen = {}
_dropout_states = {}


def _convolve(tensor, weight, stride, padding, dilation, transposed, output_padding, groups, benchmark):
    """There are two algorithms, with different bits. With `benchmark`, each thread searches, and the winners differ."""
    key = threading.get_ident(), tensor.shape, weight.shape, transposed
    if benchmark and key not in _chosen:
        torch.empty(SEARCH_BYTES, dtype=torch.uint8, device="cuda")
        _chosen[key] = threading.current_thread() is threading.main_thread()
    wide = torch.float64 if _chosen.get(key) else tensor.dtype
    options = stride, padding, dilation, transposed, output_padding, groups
    return aten.convolution(tensor.to(wide), weight.to(wide), None, *options).to(tensor.dtype)


def convolution(tensor, weight, padding, stride, dilation, groups, benchmark, *_):
    return _convolve(tensor, weight, stride, padding, dilation, False, [0] * len(stride), groups, benchmark)


def transposed_convolution(tensor, weight, padding, output_padding, stride, dilation, groups, benchmark, *_):
    return _convolve(tensor, weight, stride, padding, dilation, True, output_padding, groups, benchmark)


def depthwise_convolution(tensor, weight, kernel_size, bias, stride, padding, dilation):
    return aten.convolution(tensor, weight, bias, stride, padding, dilation, False, [0, 0], tensor.shape[1])


def batch_norm(*args):
    return *aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8)


def batch_norm_backward(tensor, gradient, weight, mean, variance, saved_mean, saved_scale, eps, reserve):
    statistics = mean, variance, saved_mean, saved_scale
    return aten.native_batch_norm_backward(gradient, tensor, weight, *statistics, True, eps, [True] * 3)


def flatten_weights(weights, *_):
    flat = torch.cat([weight.reshape(-1) for weight in weights])
    for weight, part in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
        weight.set_(part.view_as(weight))
    return flat


def new_dropout_state(dropout, train, seed, **options):
    return torch.tensor([seed]).view(torch.uint8).cuda(non_blocking=True)


def _call_rnn(mode, packed, *args):
    """What torch does on the way to `_cudnn_rnn`. Its own code would call the real cuDNN."""
    if packed:
        tensor, sizes, hidden, weights, has_biases, layers, dropout, train, bidirectional, batch_first = *args, False
    else:
        tensor, hidden, weights, has_biases, layers, dropout, train, bidirectional, batch_first, sizes = *args, None
    first, cell = hidden if isinstance(hidden, list | tuple) else (hidden, None)
    state = None
    if train and dropout:
        # It is seeded again whenever the generator has been, and otherwise goes on by itself.
        if _dropout_states.get(tensor.device, [None])[0] != count("seedings"):
            options = {"dtype": torch.uint8, "device": tensor.device}
            fresh = aten._cudnn_init_dropout_state(dropout, train, draw_seed(device=tensor.device), **options)
            _dropout_states[tensor.device] = count("seedings"), fresh
        state = _dropout_states[tensor.device][1]
    size = (first if cell is None else cell).shape[-1]
    shape = mode, size, first.shape[-1] * (first.shape[-1] != size), layers, batch_first
    options = dropout, train, bidirectional, [] if sizes is None else sizes.tolist(), state
    results = aten._cudnn_rnn(tensor, weights, 4 if has_biases else 2, None, first, cell, *shape, *options)
    return results[: 2 if cell is None else 3]


def _run_rnn(settings, seed, tensor, hidden, weights):
    mode, _, _, layers, batch_first, dropout, train, bidirectional, sizes = settings
    hidden, has_biases = hidden if mode == 2 else hidden[0], any(weight.dim() == 1 for weight in weights)
    options = hidden, weights, has_biases, layers, dropout, train, bidirectional
    with seeded(seed):
        if sizes:
            return _RNNS[mode].data(tensor, torch.tensor(sizes), *options)
        return _RNNS[mode].input(tensor, *options, batch_first)


def rnn(tensor, weights, _, flat, first, cell, *rest):
    *settings, state = rest
    seed = torch.zeros(1, dtype=torch.int64) if state is None else state.view(torch.int64).add_(1)
    output, *last = _run_rnn(settings, int(seed), tensor, [first] if cell is None else [first, cell], weights)
    reserve = torch.cat([seed.view(torch.uint8), torch.zeros(4 * output.nbytes, dtype=torch.uint8)])
    return output, *(*last, tensor.new_empty(0))[:2], reserve, torch.cat([weight.reshape(-1) for weight in weights])


def rnn_backward(tensor, weights, _, flat, first, cell, output, of_output, of_first, of_cell, *rest):
    *settings, _, reserve, _ = rest
    seed, hidden = int(reserve[:8].view(torch.int64)), [first] if cell is None else [first, cell]

    def run(tensor, *others):
        return _run_rnn(settings, seed, tensor, others[: len(hidden)], others[len(hidden) :])

    results = gradients(run, [tensor, *hidden, *weights], [of_output, of_first, of_cell])
    return *results[:2], None if cell is None else results[2], list(results[1 + len(hidden) :])


STAND_INS = {
    aten.cudnn_convolution.default: convolution,
    aten.cudnn_convolution_transpose.default: transposed_convolution,
    aten._conv_depthwise2d.default: depthwise_convolution,
    aten.cudnn_batch_norm.default: batch_norm,
    aten.cudnn_batch_norm_backward.default: batch_norm_backward,
    aten._cudnn_rnn.default: rnn,
    aten._cudnn_rnn_backward.default: rnn_backward,
}
# These take the device's tensors as they are.
ON_DEVICE = {
    aten._cudnn_rnn_flatten_weight.default: flatten_weights,
    aten._cudnn_init_dropout_state.default: new_dropout_state,
}
COMPOSITES = {
    overload: functools.partial(_call_rnn, mode, overload is packet.data)
    for mode, packet in enumerate(_RNNS)
    for overload in (packet.input, packet.data)
}
