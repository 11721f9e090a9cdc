"""Native operators for those that only CUDA has. Each takes the recorded arguments by name."""

from collections.abc import Callable
from typing import Any

import torch

from torch_memkit._compat.operators import cpu_attention, cpu_attention_backward, softmax_backward
from torch_memkit.trace._nodes import Node
from torch_memkit.trace._values import views_in

aten = torch.ops.aten
Arguments = dict[str, Any]


def equivalent(node: Node, off_cuda: bool) -> Callable[..., Any] | None:
    name = node.name.removeprefix("aten::").replace("miopen_batch", "cudnn_batch")
    function = _EVERYWHERE.get(name) or (_OFF_CUDA.get(name) if off_cuda else None)
    if name in ("pin_memory", "_pin_memory") and not torch.accelerator.is_available():
        function = _copy
    # Guessed strides can rule out a view that the real ones allowed.
    if name in ("view", "_unsafe_view") and not all(view.strides_known for view in views_in(node.inputs)):
        function = _reshape if isinstance(node.inputs[-1], list) else None
    return None if function is None else lambda **arguments: function(arguments)


def _pick(arguments: Arguments, names: str) -> list[Any]:
    return [arguments.get(name) for name in names.split()]


def _copy(a: Arguments) -> Any:
    return a["self"].clone()


def _reshape(a: Arguments) -> Any:
    return a["self"].reshape(a["size"])


def _record_stream(a: Arguments) -> None:
    if a["self"].device.type != "cpu":
        a["self"].record_stream(torch.accelerator.current_stream())


def _batch_norm(a: Arguments) -> Any:
    names = "input weight bias running_mean running_var training exponential_average_factor epsilon"
    return aten.native_batch_norm(*_pick(a, names))


def _batch_norm_backward(a: Arguments) -> Any:
    tensors = _pick(a, "grad_output input weight running_mean running_var save_mean save_var")
    return aten.native_batch_norm_backward(*tensors, True, a["epsilon"], [True] * 3)


def _layer_norm_backward(a: Arguments) -> Any:
    # CUDA keeps the statistics of a half-precision layer in float32. The CPU wants the weight's dtype.
    dtype = (a["input"] if a["weight"] is None else a["weight"]).dtype
    return aten.native_layer_norm_backward(**{**a, "mean": a["mean"].to(dtype), "rstd": a["rstd"].to(dtype)})


def _softmax(function: Callable[..., Any]) -> Callable[[Arguments], Any]:
    return lambda a: function(a["self"], a["dim"], dtype=torch.float32 if a["half_to_float"] else None)


def _softmax_backward(log: bool) -> Callable[[Arguments], Any]:
    # Only CUDA's kernel converts to the input's dtype itself.
    return lambda a: aten.to.dtype(softmax_backward(*_pick(a, "grad_output output dim"), log=log), a["input_dtype"])


def _rms_norm_backward(a: Arguments) -> Any:
    dims, weight = list(range(-len(a["normalized_shape"]), 0)), a["weight"]
    scale = a["rstd"].reshape(*a["input"].shape[: dims[0]], *[1] * len(dims)).to(a["input"].dtype)
    normal = a["input"] * scale
    gradient = a["grad_out"] if weight is None else a["grad_out"] * weight
    of_input = (gradient - normal * (gradient * normal).mean(dims, keepdim=True)) * scale
    return of_input, None if weight is None else (a["grad_out"] * normal).sum_to_size(weight.shape)


def _convolution(a: Arguments) -> Any:
    transposed = "output_padding" in a
    arguments = _pick(a, "self weight bias stride padding dilation")
    return aten.convolution(*arguments, transposed, a.get("output_padding", [0] * len(a["stride"])), a["groups"])


def _attention(a: Arguments) -> Any:
    # The CPU's fused kernel has no dropout.
    return cpu_attention(*_pick(a, "query key value"), 0.0, a.get("is_causal", False), **_attention_options(a))


def _attention_backward(a: Arguments) -> Any:
    query, key, value, out = _pick(a, "query key value out")
    sums = a["logsumexp"].flatten(2)[..., : query.shape[2]]  # CUDA's kernels pad it.
    gradient = a["grad_out" if "grad_out" in a else "grad_out_"]
    if not (gradient.shape == out.shape == query.shape and sums.shape == query.shape[:3] and key.shape == value.shape):
        raise ValueError("the CPU's fused attention needs one head size for queries, keys and values")
    causal = a.get("is_causal", False)
    return cpu_attention_backward(gradient, query, key, value, out, sums, 0.0, causal, **_attention_options(a))


def _attention_options(a: Arguments) -> Arguments:
    return {"attn_mask": a.get("attn_bias"), "scale": a.get("scale")}


def _rnn(a: Arguments) -> Any:
    function = (aten.rnn_relu, aten.rnn_tanh, aten.lstm, aten.gru)[a["mode"]]
    state = a["hx"] if a["cx"] is None else [a["hx"], a["cx"]]
    has_biases = any(weight.dim() == 1 for weight in a["weight"])
    shared = (state, a["weight"], has_biases, *_pick(a, "num_layers dropout train bidirectional"))
    if a["batch_sizes"]:
        return function.data(a["input"], torch.tensor(a["batch_sizes"]), *shared)
    return function.input(a["input"], *shared, a["batch_first"])


def _rnn_backward(a: Arguments) -> Any:
    """No native operator does this alone, so the forward pass runs again."""
    sources = [tensor.requires_grad_() for tensor in (*_pick(a, "input hx cx"), *a["weight"]) if tensor is not None]
    with torch.enable_grad():
        pairs = [
            pair for pair in zip(_rnn(a), _pick(a, "grad_output grad_hy grad_cy"), strict=False) if pair[1] is not None
        ]
    found = list(torch.autograd.grad([pair[0] for pair in pairs], sources, [pair[1] for pair in pairs]))
    return found[0], found[1], None if a["cx"] is None else found[2], found[-len(a["weight"]) :]


_EVERYWHERE: dict[str, Callable[[Arguments], Any]] = {
    "record_stream": _record_stream,
    "detach_": lambda a: a["self"].detach(),  # Each argument is a view here, which cannot be detached in place.
}
_OFF_CUDA: dict[str, Callable[[Arguments], Any]] = {
    "cudnn_batch_norm": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "cudnn_convolution": _convolution,
    "cudnn_convolution_transpose": _convolution,
    "cudnn_convolution_relu": lambda a: _convolution(a).relu_(),
    "cudnn_convolution_add_relu": lambda a: _convolution(a).add_(a["z"], alpha=a["alpha"] or 1).relu_(),
    "cudnn_grid_sampler": lambda a: aten.grid_sampler_2d(a["self"], a["grid"], 0, 0, True),
    "cudnn_grid_sampler_backward": lambda a: aten.grid_sampler_2d_backward(
        *_pick(a, "grad_output self grid"), 0, 0, True, [True, True]
    ),
    "cudnn_affine_grid_generator": lambda a: aten.affine_grid_generator(a["theta"], _pick(a, "N C H W"), True),
    "cudnn_affine_grid_generator_backward": lambda a: aten.affine_grid_generator_backward(
        a["grad"], _pick(a, "N C H W"), True
    ),
    "_cudnn_rnn": _rnn,
    "_cudnn_rnn_backward": _rnn_backward,
    "_cudnn_rnn_flatten_weight": lambda a: torch.cat([weight.flatten() for weight in a["weight_arr"]]),
    "_fused_dropout": lambda a: aten.native_dropout(a["self"], 1 - a["p"], True),
    "_softmax": _softmax(torch.softmax),
    "_log_softmax": _softmax(torch.log_softmax),
    "_softmax_backward_data": _softmax_backward(log=False),
    "_log_softmax_backward_data": _softmax_backward(log=True),
    "_fused_rms_norm_backward": _rms_norm_backward,
    "native_layer_norm_backward": _layer_norm_backward,
    **{f"_scaled_dot_product_{kind}_attention": _attention for kind in ("flash", "efficient", "cudnn")},
    **{f"_scaled_dot_product_{k}_attention_backward": _attention_backward for k in ("flash", "efficient", "cudnn")},
}
