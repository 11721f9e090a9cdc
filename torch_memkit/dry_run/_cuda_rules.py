"""What CUDA's kernels allocate besides their results. The rules restate torch's source, and cuDNN's documented ways."""

import math

import torch

from torch_memkit._native import _C
from torch_memkit.dry_run._calls import Call, Layout
from torch_memkit.dry_run._memory import Memory, Rule, round_up


def _convolution(call: Call, memory: Memory) -> None:
    """Tensor cores want the channels last, so cuDNN transposes all three operands of any other layout in its workspace.

    Which algorithm it picks cannot be known, and some take more. With no room, torch falls back to one that takes none.
    """
    tensor, weight = call["input"], call["weight"]
    is_backward = call.name == "convolution_backward"
    output = Layout.of(call["grad_output"]) if is_backward else memory.results[0]
    is_depthwise = call["groups"] == tensor.shape[1] > 1  # Torch has its own kernel.
    is_product = math.prod((*weight.shape[2:], *call["stride"])) == 1  # A matrix product, in any layout.
    has_tensor_cores = tensor.itemsize == 2 or (tensor.itemsize == 4 and memory.card.capability[0] >= 8)
    transposes = has_tensor_cores and tensor.is_contiguous() and weight.is_contiguous()
    workspace = (tensor.nbytes + weight.nbytes + output.nbytes) * (transposes and not is_depthwise and not is_product)
    if torch.backends.cudnn.benchmark and not is_depthwise:
        memory.notes.add(
            "The search for algorithms takes what is free for a moment, and is not modelled", "cudnn.benchmark"
        )
    for index in [index for index in (0, 1) if call["output_mask"][index]] if is_backward else [0]:
        memory.make(index)
        if workspace and _C.card_has_room(workspace):
            memory.scratch(workspace)


def _embedding_gradient(call: Call, memory: Memory) -> None:
    """Beyond 3,072 indices, it sorts them, and sums each run of up to ten equal ones on its own, in float32."""
    count, (rows, width) = call["indices"].numel(), memory.results[0].shape
    memory.make()
    if count > 3072:
        memory.scratch(8 * count, 8 * count, (min(count, rows) + count // 10) * width * 4)


def _attention_gradient(call: Call, memory: Memory) -> None:
    """The query's gradient is summed in float32 tiles. Grouped keys and values get a gradient for each head first."""
    gradient, query, key = call.arguments[0], call["query"], call["key"]
    batch, heads, length, width = query.shape
    is_by_position = gradient.stride()[1:] == (gradient.shape[3], heads * gradient.shape[3], 1)
    with memory.holding(gradient.nbytes * (not is_by_position)):
        memory.make()
        if query.dtype == torch.float32:  # The product of the output and its gradient is then a tensor.
            memory.scratch(gradient.nbytes)
        expanded = key.nbytes * heads // key.shape[1] * (heads != key.shape[1])
        memory.scratch(batch * heads * round_up(length, 64) * round_up(width, 32) * 4, expanded, expanded)


def _sort(call: Call, memory: Memory) -> None:
    """A short row is sorted in place. A radix sort needs a second copy of the values and the indices."""
    tensor = call["self"]
    memory.make()
    if tensor.dim() and tensor.shape[call["dim"]] > 4096:
        memory.scratch(tensor.nbytes, 8 * tensor.numel())


RULES: dict[str, Rule] = {
    **dict.fromkeys(("convolution", "_convolution", "convolution_backward"), _convolution),
    **{f"_scaled_dot_product_{way}_attention_backward": _attention_gradient for way in ("flash", "efficient", "cudnn")},
    "embedding_dense_backward": _embedding_gradient,
    "sort": _sort,
}
