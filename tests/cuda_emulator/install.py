"""Putting a stand-in in the place of each of torch's CUDA kernels."""

import functools
import warnings

import torch

from tests.cuda_emulator import attention, cudnn, kernels

aten = torch.ops.aten

# These launch no kernel, so torch's own CUDA code keeps serving them.
_KERNEL_FREE = {
    "empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "_local_scalar_dense",
    "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "_efficientzerotensor",
    "_fused_sdp_choice", "_use_cudnn_ctc_loss",
}  # fmt: skip


@functools.cache
def install():
    library = torch.library.Library("aten", "IMPL")
    special = kernels.STAND_INS | attention.STAND_INS | cudnn.STAND_INS
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("copy_", kernels.copy_kernel(), "CUDA", with_keyset=True)
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, _, full_name = qualified.partition("::")
            name, _, overload = full_name.partition(".")
            if namespace == "aten" and name not in _KERNEL_FREE | {"copy_"}:
                op = getattr(getattr(aten, name), overload or "default")
                library.impl(op, cudnn.ON_DEVICE.get(op) or kernels.Kernel(op, special.get(op, op)), "CUDA")
        for op, function in cudnn.COMPOSITES.items():
            for key in ("AutogradCUDA", "CUDA"):
                library.impl(op, function, key)
    return library
