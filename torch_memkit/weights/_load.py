"""Binding a model's weights to a checkpoint."""

import os
from pathlib import Path

import torch

from torch_memkit import _nested, _supported
from torch_memkit._native import _C
from torch_memkit.lazy import lazy_alloc, materialize
from torch_memkit.weights._folders import read_checkpoint
from torch_memkit.weights._names import KeyMap, LoadResult, match_names
from torch_memkit.weights._rebind import can_rebind, rebind


def lazy_load(
    module: torch.nn.Module,
    path: str | os.PathLike[str],
    *,
    strict: bool = True,
    dtype: torch.dtype | None = None,
    key_map: KeyMap | None = None,
) -> LoadResult:
    """Bind the module's weights to a checkpoint. Each is read on first access.

    `path` is a safetensors file, a `torch.save` file or a Hub folder. `dtype` applies to floating parameters.
    `key_map`, a mapping or a function, renames the checkpoint's keys. A failure leaves the module unchanged.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"lazy_load takes a module, not {type(module).__name__}.")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating torch.dtype, not {dtype!r}.")
    _supported.require("weights")
    path = Path(path).expanduser()
    stored, targets = read_checkpoint(path), module.state_dict(keep_vars=True)
    names, result = match_names(module, targets, stored, key_map)
    # In the model's order, so that of two names for a tied weight the last wins, as in load_state_dict.
    sources = {key: stored[names[key]] for key in targets if key in names}
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    problems = [problem for key, source in sources.items() if (problem := _problem(key, targets[key], source, own))]
    if strict:
        problems += [
            f"{kind}: {_some(keys)}" for kind, keys in zip(("missing", "unexpected"), result, strict=True) if keys
        ]
    if problems:
        raise RuntimeError(f"{path} does not fit {type(module).__name__}:\n  " + "\n  ".join(problems[:20]))

    new_dtypes = {id(p): dtype for p in module.parameters() if dtype not in (None, p.dtype) and p.is_floating_point()}
    bindings = {id(targets[key]): (targets[key], source) for key, source in sources.items()}
    bindings = {id(p): (p, p) for p in module.parameters() if id(p) in new_dtypes} | bindings
    with torch.no_grad():
        values = [(tensor, _value(tensor, source, new_dtypes.get(id(tensor)))) for tensor, source in bindings.values()]
        with lazy_alloc():
            for tensor, value in values:
                if value.dtype != tensor.dtype or _is_replaceable(tensor):
                    rebind(tensor, value)
                else:
                    tensor.copy_(value)
    return result


def _problem(key: str, target: object, source: torch.Tensor, own: set[int]) -> str | None:
    if not isinstance(target, torch.Tensor) or id(target) not in own:
        return f"{key} is made by a state-dict hook, so it cannot be bound. Use load_state_dict."
    if torch.nn.parameter.is_lazy(target):
        return f"{key} has no shape yet. Run the model once first."
    if target.is_meta:
        return f"{key} is on the meta device. Build the model inside memkit.lazy_alloc() instead."
    if not (_nested.is_plain(target) and _nested.is_plain(source)) or source.is_meta:
        return f"{key} is sharded, sparse, quantized or without data. Bind plain weights, and shard them afterwards."
    if target.shape != source.shape:
        return f"{key} has shape {tuple(source.shape)} in the checkpoint and {tuple(target.shape)} in the model."
    return None


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:10]) + (f" and {len(keys) - 10} more" if len(keys) > 10 else "")


def _value(tensor: torch.Tensor, source: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """What `tensor` is to hold, in its own layout. Whatever has to be read now is read before anything changes."""
    with lazy_alloc():
        value = torch.empty_like(tensor, dtype=dtype).copy_(source)
    stays_lazy = _is_replaceable(tensor) or (_C.is_lazy(tensor) and not _C.is_offloaded(tensor))
    return value if stays_lazy else materialize(value)


def _is_replaceable(tensor: torch.Tensor) -> bool:
    """Whether a real tensor's memory can go. If anything else sees that memory, it is written, as ever."""
    if _C.is_lazy(tensor) or _C.has_other_owners(tensor) or not can_rebind(tensor):
        return False
    return tensor.untyped_storage().resizable() and not (tensor.is_cpu and (tensor.is_shared() or tensor.is_pinned()))
