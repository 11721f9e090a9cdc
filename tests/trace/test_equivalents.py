"""Each operator that only CUDA has, in a written trace, against autograd on the public function."""

import pytest
import torch
from torch.nn import functional as F

import torch_memkit as memkit
from tests.trace.traces import Tensor, Watch, write


def cuda(storage, *shape, **options):
    return Tensor(storage, *shape, device="cuda:0", **options)


def results_of(folder, calls, results):
    """The values of `results` after `calls`."""
    with Watch("alias") as watch:
        report = memkit.replay(write(folder, *calls, *(("alias", [t], [t]) for t in results)), device="cpu")
    assert report.skip_reasons == {}
    return [call[0].clone().requires_grad_() for call in watch.calls[-len(results) :]]


def test_batch_norm(tmp_path):
    x, y, dy, dx = (cuda(i, 2, 3, 4, 4) for i in range(1, 5))
    weight, bias, mean, spread, dw, db = (cuda(i, 3) for i in range(5, 11))
    reserve = cuda(11, 0, dtype=torch.uint8)
    calls = [
        ("cudnn_batch_norm", [x, weight, bias, None, None, True, 0.1, 1e-5], [y, mean, spread, reserve]),
        ("cudnn_batch_norm_backward", [x, dy, weight, None, None, mean, spread, 1e-5, reserve], [dx, dw, db]),
    ]
    x, weight, bias, dy, *ours = results_of(tmp_path, calls, [x, weight, bias, dy, y, dx, dw, db])
    y = F.batch_norm(x, None, None, weight, bias, training=True)
    torch.testing.assert_close(ours, [y, *torch.autograd.grad(y, [x, weight, bias], dy)])


def test_convolution(tmp_path):
    x, weight, y = cuda(1, 2, 3, 8, 8), cuda(2, 5, 3, 3, 3), cuda(3, 2, 5, 4, 4)
    call = ("cudnn_convolution", [x, weight, [1, 1], [2, 2], [1, 1], 1, False, False, True], [y])
    x, weight, y = results_of(tmp_path, [call], [x, weight, y])
    torch.testing.assert_close(y, F.conv2d(x, weight, stride=2, padding=1))


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_attention(kind, tmp_path):
    q, k, v, y, dy, dq, dk, dv = (cuda(i, 2, 1, 5, 8) for i in range(1, 9))
    sums, seed = cuda(9, 2, 1, 5), cuda(10, dtype=torch.int64)
    forward, backward = {
        "flash": ([0.0, True], [y, sums, None, None, 5, 5, 0.0, True, seed, seed]),
        "efficient": ([None, True, 0.0, True], [None, y, sums, seed, seed, 0.0, [True] * 4, True]),
        "cudnn": ([None, True, 0.0, True], [y, sums, seed, seed, None, None, None, 5, 5, 0.0, True]),
    }[kind]
    name = f"_scaled_dot_product_{kind}_attention"
    calls = [(name, [q, k, v, *forward], [y, sums]), (f"{name}_backward", [dy, q, k, v, *backward], [dq, dk, dv])]
    q, k, v, dy, *ours = results_of(tmp_path, calls, [q, k, v, dy, y, dq, dk, dv])
    y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(ours, [y, *torch.autograd.grad(y, [q, k, v], dy)])


def test_lstm(tmp_path):
    x, dx, y, dy = cuda(1, 5, 2, 3), cuda(2, 5, 2, 3), cuda(3, 5, 2, 4), cuda(4, 5, 2, 4)
    h, c, weights = cuda(5, 1, 2, 4), cuda(6, 1, 2, 4), [cuda(7, 16, 3), cuda(7, 16, 4, offset=48)]
    flat, settings = cuda(7, 112), [2, 4, 0, 1, False, 0.0, True, False, [], None]
    calls = [
        ("_cudnn_rnn", [x, weights, 2, flat, h, c, *settings], [y]),
        ("_cudnn_rnn_backward", [x, weights, 2, flat, h, c, y, dy, None, None, *settings, None, [True] * 4], [dx]),
    ]
    x, h, c, first, second, dy, *ours = results_of(tmp_path, calls, [x, h, c, *weights, dy, y, dx])
    y = torch.lstm(x, (h, c), [first, second], False, 1, 0.0, True, False, False)[0]
    torch.testing.assert_close(ours, [y, *torch.autograd.grad(y, x, dy)])


def test_half_precision_layers_with_float_statistics(tmp_path):
    x, dy, dx = (cuda(i, 2, 8, dtype=torch.float16) for i in range(1, 4))
    weight, mean, spread, y = cuda(4, 8, dtype=torch.float16), cuda(5, 2, 1), cuda(6, 2, 1), cuda(7, 2, 8)
    calls = [
        ("_softmax", [x, 1, True], [y]),
        ("_softmax_backward_data", [y, y, 1, 5], [dy]),
        ("native_layer_norm_backward", [dy, x, [8], mean, spread, weight, weight, [True] * 3], [dx]),
    ]
    x, y, dy = results_of(tmp_path, calls, [x, y, dy])
    expected = x.softmax(1, dtype=torch.float32)
    torch.testing.assert_close([y, dy], [expected, *torch.autograd.grad(expected, x, y)])


def test_rms_norm_backward(tmp_path):
    x, square, dy, dx = (cuda(i, 3, 8) for i in range(1, 5))
    weight, dw, scale = cuda(5, 8), cuda(6, 8), cuda(7, 3, 1)
    calls = [
        ("square", [x], [square]),
        ("mean.dim", [square, [1], True, None], [scale]),
        ("rsqrt_", [scale], [scale]),
        ("_fused_rms_norm_backward", [dy, x, [8], scale, weight, [True, True]], [dx, dw]),
    ]
    x, weight, dy, *ours = results_of(tmp_path, calls, [x, weight, dy, dx, dw])
    torch.testing.assert_close(ours, list(torch.autograd.grad(F.rms_norm(x, [8], weight, 0.0), [x, weight], dy)))
