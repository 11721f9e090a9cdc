"""FSDP2 compares its shards' addresses once, and makes its buffers from nothing, outside the model's call.

Gathered weights are bare storages, which count against the budget until FSDP2 frees them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_memkit._compat.patches import surrounded
from torch_memkit._native import _C

# The padded shard, its flat view, and the part of it that the weight has.
_OWN_ALIASES = 3


def sharded_weights(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str, torch.nn.Parameter]]:
    """Each with its module and its name there, also while a gathered weight has its place."""
    for each in _sharded_parameters(model):
        yield each._module_info.module, each._module_info.param_name, each.sharded_param


def move_shards(model: torch.nn.Module, device: torch.device, to_cell: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Puts a cell in the place of each plain shard on the device, unless the program has an alias of the shard."""
    for each in _sharded_parameters(model):
        shard = each.sharded_param._local_tensor
        is_plain = type(shard) is torch.Tensor and not (_C.is_offloaded(shard) or each.offload_to_cpu)
        is_idle = each.sharded_state.name == "SHARDED" and _C.count_owners(shard) <= _OWN_ALIASES
        if is_plain and is_idle and shard.device == device and shard.numel():
            each.sharded_param._local_tensor = to_cell(shard)
            each.reset_sharded_param()


def _sharded_parameters(model: torch.nn.Module) -> Iterator[Any]:
    # Modules that are sharded as one have one state.
    sharded: list[Any] = [module for module in model.modules() if hasattr(type(module), "_get_fsdp_state")]
    states = {id(state): state for state in (module._get_fsdp_state() for module in sharded)}
    for state in states.values():
        for group in getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]:
            yield from getattr(group, "fsdp_params", ())


def _compare_addresses(original: Callable[..., Any], /, *args: Any) -> Any:
    return _C.run_with_passing_addresses(functools.partial(original, *args))


def _in_account_of_shards(original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
    shards = [each._sharded_param_data for each in group.fsdp_params]
    return _C.run_in_account_of(shards, functools.partial(original, group, *args, **kwargs), with_factories=True)


@contextlib.contextmanager
def _patch_groups(module: Any) -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for name in ("unshard", "wait_for_unshard", "post_backward"):
            patches.enter_context(surrounded(module.FSDPParamGroup, name, _in_account_of_shards))
        yield


_PACKAGE = "torch.distributed.fsdp._fully_shard"
PATCHES = {
    f"{_PACKAGE}._fsdp_param": lambda module: surrounded(module.FSDPParam, "reset_sharded_param", _compare_addresses),
    f"{_PACKAGE}._fsdp_param_group": _patch_groups,
}
