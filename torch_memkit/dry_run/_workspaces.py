"""The memory that a kernel takes besides its results: copies of its inputs, scratch, and cuBLAS's workspace.

A kernel with no rule is taken to need nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_memkit import _operators
from torch_memkit._cards import Card
from torch_memkit._compat import cublas, hooks, kernels
from torch_memkit._native import _C
from torch_memkit.dry_run import _cpu_rules, _cuda_rules, _values
from torch_memkit.dry_run._calls import Call, Layout
from torch_memkit.dry_run._memory import Memory, block
from torch_memkit.dry_run._notes import Notes

# The kernels that begin by making these arguments contiguous.
_CONTIGUOUS = {
    **dict.fromkeys(("_softmax", "_log_softmax", "nll_loss_forward", "nll_loss2d_forward"), ("self",)),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), ("grad_output", "output")),
    **dict.fromkeys(("native_layer_norm", "_fused_rms_norm"), ("input",)),
    **dict.fromkeys(("native_layer_norm_backward", "_fused_rms_norm_backward"), ("grad_out", "input")),
    **dict.fromkeys(("embedding_dense_backward", "mkldnn_rnn_layer_backward"), ("grad_output",)),
}
# These take channels-last tensors too.
_DENSE = {
    **dict.fromkeys(("max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d"), ("self",)),
    **dict.fromkeys(
        ("max_pool2d_with_indices_backward", "avg_pool2d_backward", "_adaptive_avg_pool2d_backward"), ("grad_output",)
    ),
    "convolution": ("input", "weight"),
    "convolution_backward": ("grad_output", "input", "weight"),
}
_DENSE_ON_CUDA = {**_DENSE, "native_batch_norm": ("input",), "native_batch_norm_backward": ("grad_out",)}


class Workspaces:
    def __init__(self, card: Card, notes: Notes) -> None:
        self._card, self._notes = card, notes
        self._of_cublas: dict[bool, Tensor] = {}

    def allocate(self, call: Call, results: list[Any], make: Callable[[Layout], Tensor]) -> list[Any]:
        """The results, with a tensor in place of each layout, in among the kernel's other blocks."""
        memory = Memory(call, results, make, self._card, self._notes)
        with memory.holding(*_copies(call), *_casts(call)):
            if (rule := _RULES[call.device.type].get(call.name)) and all(each.numel() for each in call.tensors):
                rule(call, memory)
            memory.make()
            self.use_cublas(call)
        return memory.results

    def use_cublas(self, call: Call) -> None:
        """Where torch keeps a workspace for each thread, the backward pass has one of its own, as it has a thread."""
        if call.device.type != "cuda" or not _operators.is_listed("multiplies_matrices", call.kernel.name):
            return
        if (is_backward := hooks.is_in_backward()) not in self._of_cublas:
            workspace = block(cublas.workspace_bytes(self._card.capability), call.device)
            if cublas.is_workspace_kept():
                self._of_cublas[is_backward] = workspace

    def release(self) -> None:
        self._of_cublas.clear()


def _copies(call: Call) -> list[int]:
    is_cpu = call.device.type == "cpu"
    copied = [call[name] for name in _CONTIGUOUS.get(call.name, ()) if _is_scattered(call[name])]
    copied += [
        call[name] for name in (_DENSE if is_cpu else _DENSE_ON_CUDA).get(call.name, ()) if _has_gaps(call[name])
    ]
    if call.name in ("mm", "addmm") or (call.name in ("bmm", "baddbmm") and not is_cpu):
        copied += [each for each in call.tensors[-2 - len(call.written) :][:2] if not _suits_blas(each)]
    return [each.numel() * each.itemsize for each in copied]


def _is_scattered(tensor: Tensor | None) -> bool:
    return tensor is not None and not tensor.is_contiguous()


def _has_gaps(tensor: Tensor) -> bool:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return not tensor.is_contiguous() and not (
        tensor.dim() in formats and tensor.is_contiguous(memory_format=formats[tensor.dim()])
    )


def _suits_blas(matrix: Tensor) -> bool:
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    return (across == 1 and down >= columns) or (down == 1 and across >= rows) or matrix.is_contiguous()


def _casts(call: Call) -> list[int]:
    """The CPU converts operands to a common dtype ahead of the kernel. So does CUDA for a reduction."""
    if call.name in ("sum", "mean", "prod", "cumsum", "linalg_vector_norm"):
        tensor = call.tensors[0]
        is_exact = not (tensor.is_floating_point() or tensor.is_complex())
        dtype = call.get("dtype") or (torch.int64 if is_exact else tensor.dtype)
        if call.device.type == "cpu" and call.name == "mean" and dtype.itemsize == 2:
            dtype = torch.float32
        is_fused = call.device.type == "cuda" and tensor.is_floating_point() and dtype == torch.float32
        return [] if dtype == tensor.dtype or is_fused else [tensor.numel() * dtype.itemsize]
    if call.device.type != "cpu" or not call.kernel.is_pointwise or call.name.startswith(("where", "masked_fill")):
        return []
    operands = [each for each in call.tensors if each.dim()]
    common = operands[0].dtype if operands else torch.bool
    for each in operands:
        common = torch.promote_types(common, each.dtype)
    if not common.is_floating_point and any(type(each) is float for each in call.arguments):
        common = torch.get_default_dtype()
    return [each.numel() * common.itemsize for each in operands if each.dtype != common]


def _unreduced_loss(call: Call, memory: Memory) -> None:
    tensor = call["self"]
    if not call["reduction"] or call.written:
        return
    if _keeps_unreduced(call.name):
        memory.results[0] = Layout((tensor.numel(),), (1,), tensor.dtype)
        memory.make()
        kernels.resize(memory.results[0], (), ())
        _values.on_host(memory.results[0]).fill_(_values.stand_in(tensor.dtype, call.name))
    memory.make()
    memory.scratch(tensor.nbytes)


@functools.cache
def _keeps_unreduced(name: str) -> bool:
    """In some versions of torch, the one number that a loss returns lies in a storage as large as its input."""
    pair = torch.ones(2, device="cpu")
    return _C.storage_bytes(getattr(torch.ops.aten, name)(pair, pair)) == pair.nbytes


_LOSSES = dict.fromkeys(("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"), _unreduced_loss)
_RULES = {"cpu": {**_LOSSES, **_cpu_rules.RULES}, "cuda": {**_LOSSES, **_cuda_rules.RULES}}
