"""What each tool assumes about torch's internals, as checks that take a millisecond or so.

A check raises if its assumption is false. It runs on a new thread, with no mode turned on, unless it is listed below.
"""

import operator
from collections.abc import Callable

import torch

from torch_memkit._native import _C
from torch_memkit._native.records import Heads

Check = Callable[[], None]


def names(*paths: str) -> Check:
    """That these exist under `torch`. What `_compat` imports needs no check: a failed import disables its tool."""

    def private_names_exist() -> None:
        for path in paths:
            operator.attrgetter(path)(torch)

    return private_names_exist


def _require(holds: bool, assumption: str) -> None:
    if not holds:
        raise RuntimeError(f"it is not true that {assumption}.")


def owners_can_be_counted() -> None:
    tensor = torch.empty(1)
    tensor.untyped_storage()  # Its Python object lives on, and must not count.
    alone = not _C.has_other_owners(tensor) and tensor._use_count() == 1
    view = tensor[:]
    _require(alone and _C.has_other_owners(view), "use counts tell a tensor with views from one without")


def lazy_tensors_can_be_guarded() -> None:
    _C.install_lazy_kernels()
    outer = _C.exchange_lazy(True)
    try:
        view = torch.full((2,), 3)[1:]
    finally:
        _C.exchange_lazy(outer)
    _require(_C.is_lazy(view), "factories and views reach the kernels of lazy tensors")
    _require(view.data_ptr() != 0 and view.tolist() == [3], "torch asks a tensor for its storage before it reads it")


def operators_reach_the_tape() -> None:
    _C.install_tape_kernels()
    weight = torch.ones(2, requires_grad=True)
    recorded = _C.Pass(weight.device, 0, [], True, Heads(), None)
    try:
        negated = torch._neg_view(weight * 2) + 1
    finally:
        recorded.close()
    seen = [op.name for op in recorded.ops()]
    _require(seen == ["aten::mul", "aten::_neg_view", "aten::add"], "operators can be recorded below autograd")
    _require(negated.tolist() == [-1, -1], "negated views keep their sign meanwhile")


def autograd_nodes_can_be_read() -> None:
    from torch_memkit._compat import autograd

    first = torch.ones(2, requires_grad=True).exp()
    node, later = first.grad_fn, first.sum().grad_fn
    _require(autograd.sequence_number(later) == autograd.sequence_number(node) + 1, "nodes are numbered in order")
    _require(autograd.gradient_shape(node, 0) == ((2,), first.dtype), "a node tells the shape of its gradient")
    _require(autograd.is_generated(type(node)) and autograd.can_save(type(node)), "a node tells what it can save")
    _require(autograd.saved_tensor_hooks_are_free(), "saved-tensor hooks can be seen")


def limits_of_fakes_can_be_told() -> None:
    from torch_memkit._compat import autograd, graphs

    with autograd.without_dispatch_modes():
        with graphs.new_fake_mode():
            fake = torch.empty(2, device="cpu")
            errors = [_error_of(work) for work in (lambda: bool(fake.sum()), lambda: fake.nonzero().tolist())]
        mistake = graphs.is_limit_of_fakes(_error_of(lambda: torch.empty(2, device="cpu").view(3)))
    limits = map(graphs.is_limit_of_fakes, errors)
    _require(all(limits) and not mistake, "an error's text tells a limit of fake tensors from a mistake")


def running_out_of_memory_can_be_told() -> None:
    from torch_memkit._compat.operators import is_out_of_host_memory

    error = _error_of(lambda: torch.empty(2**60, dtype=torch.uint8))
    _require(isinstance(error, torch.OutOfMemoryError) or is_out_of_host_memory(error), "the CPU's allocator is named")


def _error_of(work: Callable[[], object]) -> Exception:
    try:
        work()
    except Exception as error:
        return error
    raise RuntimeError("a call that should have failed did not.")


# With no GPU, torch 2.11's first fake mode installs a device guard that dies with its thread, and the next one crashes.
ON_THE_CALLING_THREAD = {limits_of_fakes_can_be_told}

_MODULES = ("nn.Module._apply", "Tensor._indices", "Tensor._values")
_LOADER = "utils.data.dataloader._MultiProcessingDataLoaderIter"
_LAZY = [owners_can_be_counted, lazy_tensors_can_be_guarded]

# For each tool, the checks of its Python, and those that need the extension.
BY_TOOL: dict[str, tuple[list[Check], list[Check]]] = {
    "lazy_alloc": ([names(*_MODULES)], _LAZY),
    "weights": ([names(*_MODULES, "_C._swap_tensor_impl")], _LAZY),
    "pinning": ([names(*_MODULES)], [owners_can_be_counted]),
    "streams": ([names(*_MODULES)], [owners_can_be_counted]),
    "DataLoader": (
        [names("utils.data.DataLoader._get_iterator", f"{_LOADER}._try_get_data", f"{_LOADER}._shutdown_workers")],
        [],
    ),
    "auto_checkpoint": (
        [
            names(
                "_C._functions",
                "_C._autograd._top_saved_tensors_default_hooks",
                "_C._autograd._saved_tensors_hooks_is_enabled",
                "_C._are_functorch_transforms_active",
                "_C._autograd._unsafe_set_version_counter",
                "_C._autograd._push_saved_tensors_default_hooks",
                "_C._autograd._pop_saved_tensors_default_hooks",
                "_C._current_graph_task_id",
                "_C._accelerator_setAllocatorSettings",
                "Tensor._is_view",
                "jit.is_tracing",
            ),
            autograd_nodes_can_be_read,
        ],
        [owners_can_be_counted, operators_reach_the_tape],
    ),
    "schedule": (
        [
            names(
                "_C._functorch.is_functorch_wrapped_tensor",
                "_is_functional_tensor",
                "_C._dispatch_has_kernel",
                "_C._dispatch_has_kernel_for_dispatch_key",
                "Tensor._base",
                "Tensor._post_accumulate_grad_hooks",
            ),
            limits_of_fakes_can_be_told,
        ],
        [],
    ),
    "replay": (
        [
            names(
                "_C._jit_get_schemas_for_operator",
                "_C._dispatch_has_kernel",
                "_C._should_allow_numbers_as_tensors",
                "_log_softmax_backward_data",
                "_softmax_backward_data",
                "ops.aten._scaled_dot_product_flash_attention_for_cpu",
                "ops.aten._scaled_dot_product_flash_attention_for_cpu_backward",
            ),
            running_out_of_memory_can_be_told,
        ],
        [],
    ),
    "dry_run": (
        [
            names(
                "_C._autograd._unsafe_set_version_counter",
                "_C.DispatchKey.CPU",
                "_C.DispatchKey.CompositeImplicitAutograd",
                "_C.DispatchKeySet",
                "_C._get_cudnn_enabled",
                "_C._set_cudnn_enabled",
                "_C._select_conv_backend",
                "_C._should_allow_numbers_as_tensors",
                "_ops.OpOverload.redispatch",
                "library.Library._destroy",
                "serialization._open_zipfile_writer",
                "serialization.location_tag",
                "storage._to",
            )
        ],
        [],
    ),
    "track": (
        [
            names(
                "_C._dynamo.eval_frame.set_code_exec_strategy",
                "_C._dynamo.eval_frame._FrameAction.SKIP",
                "_C._dynamo.eval_frame._FrameExecStrategy",
                "_C._current_graph_task_id",
                "_guards.GuardsSet.add",
            )
        ],
        [],
    ),
}
BY_TOOL["fit"] = (
    [
        *BY_TOOL["weights"][0],
        *BY_TOOL["auto_checkpoint"][0],
        names(
            "_utils._rebuild_tensor",
            "optim.Optimizer._process_value_according_to_param_policy",
            "nn.parallel.DistributedDataParallel._get_active_ddp_module",
        ),
    ],
    [*_LAZY, operators_reach_the_tape],
)
BY_TOOL["budget"] = (
    [*BY_TOOL["fit"][0], names("nn.Module._call_impl", "_C._dynamo.eval_frame.get_eval_frame_callback")],
    BY_TOOL["fit"][1],
)
