"""Running a model whose weights do not all fit."""

import os
import tempfile
from collections.abc import Iterable

import torch
from torch import nn

from torch_memkit import _nested, _supported
from torch_memkit._device import Device, accelerator_device, free_bytes
from torch_memkit._native import _C
from torch_memkit._sizes import Size, format_minimum, parse_size
from torch_memkit.lazy import is_lazy, lazy_alloc, materialize
from torch_memkit.streams._transfer import start_engine
from torch_memkit.weights._rebind import can_rebind, rebind

# These hand all their weights, and their children's, to one operator.
_FUSED = (nn.RNNBase, nn.MultiheadAttention, nn.TransformerEncoderLayer)
_CACHE_HEADROOM = 4


class OffloadHandle:
    """What `offload_weights` returns. Dropping it changes nothing."""

    def __init__(self, module: nn.Module, offloader: "_C.Offloader | None") -> None:
        self._offloader = offloader
        self._origins = [(t, t.device, is_lazy(t)) for t in (*module.parameters(), *module.buffers())]

    def remove(self) -> None:
        """Put the weights back on their devices, with all that was written to them. Those that were lazy are again."""
        while self._origins:
            tensor, device, was_lazy = self._origins[-1]
            data = tensor.detach() if self._offloader is None else self._offloader.release(tensor.detach())
            with lazy_alloc():
                data = data.to(device)
            rebind(tensor, data if was_lazy else materialize(data))
            self._origins.pop()
        self._offloader = None


def offload_weights(
    module: nn.Module, budget: Size, *, device: Device | None = None, prefetch: int = 1
) -> OffloadHandle:
    """Keep at most `budget` of the module's parameters resident on `device`, and fetch the rest as they are used.

    The default device is where the parameters are. `prefetch` is how many weights are read ahead of their use.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"offload_weights takes a module, not {type(module).__name__}.")
    if isinstance(prefetch, bool) or not isinstance(prefetch, int) or prefetch < 0:
        raise ValueError(f"prefetch must be a count of weights, 0 or more, not {prefetch!r}.")
    _supported.require("weights")
    limit = parse_size(budget)
    weights = _check_weights(module)
    target = _target(weights, device)
    total = _bytes_of(weights)
    if total <= limit:
        handle = OffloadHandle(module, None)
        # Everything fits, so nothing has to stand between the model and its weights.
        if any(tensor.device != target for tensor in (*weights, *module.buffers())):
            materialize([*module.parameters(), *module.buffers()], device=target)
        return handle

    needs = _needs(module)
    name, smallest = max(needs.values(), key=lambda need: need[1])
    if limit < smallest:
        raise ValueError(
            f"the smallest budget that works is {format_minimum(smallest)}, which {name} needs at once. "
            f"The budget is {limit} bytes."
        )
    if stuck := next((name for name, weight in module.named_parameters() if not can_rebind(weight)), None):
        raise RuntimeError(f"{stuck} is still part of an autograd graph. Drop the outputs of earlier steps first.")

    on_cpu = target.type == "cpu"
    if on_cpu:
        _C.set_scratch_folder(os.fsencode(tempfile.gettempdir()))
    else:
        start_engine(target)
    # A second copy on disk pays only if the page cache can hold it beside the first.
    may_cache = on_cpu and total * _CACHE_HEADROOM <= free_bytes(target)
    offloader = _C.Offloader(target, budget=limit, prefetch=min(prefetch, len(weights)), may_cache=may_cache)
    handle = OffloadHandle(module, offloader)
    # All that can fail comes before the first change.
    managed = offloader.manage(weights, [needs[id(weight)][1] for weight in weights])
    others = [tensor for tensor in (*module.parameters(), *module.buffers()) if id(tensor) not in needs]
    moved = [tensor.detach().to(target) for tensor in others]
    for tensor, data in zip([*weights, *others], [*managed, *moved], strict=True):
        rebind(tensor, data)
    return handle


def _check_weights(module: nn.Module) -> list[nn.Parameter]:
    for name, weight in module.named_parameters():
        if torch.nn.parameter.is_lazy(weight) or weight.is_meta or not _nested.is_plain(weight):
            raise ValueError(f"{name} cannot be offloaded: it is sharded, sparse, quantized or without data.")
        if _C.is_offloaded(weight):
            raise RuntimeError(f"{name} is offloaded already. Call remove() on the earlier handle first.")
    return [weight for weight in module.parameters() if weight.numel() > 0]


def _target(weights: list[nn.Parameter], device: Device | None) -> torch.device:
    places = {weight.device for weight in weights} or {torch.device("cpu")}
    if device is None and len(places) > 1:
        raise ValueError(f"the weights are on several devices ({', '.join(sorted(map(str, places)))}). Give `device`.")
    place = places.pop() if device is None else torch.device(device)
    if place.type == "cpu":
        if not all(weight.is_cpu for weight in weights):
            raise ValueError("to offload weights for the CPU, move the model there first.")
        return torch.device("cpu")
    accelerator = accelerator_device(place)
    if accelerator is None or accelerator.type != "cuda":
        raise ValueError(f"weights can be offloaded for the CPU or an available CUDA device, not for {place}.")
    return accelerator


def _bytes_of(weights: Iterable[torch.Tensor]) -> int:
    return sum({_C.storage_id(weight): _C.storage_bytes(weight) for weight in weights}.values())


def _needs(module: nn.Module) -> dict[int, tuple[str, int]]:
    """For each weight, by id: its layer, and the bytes that one operator is expected to need with it."""
    needs: dict[int, tuple[str, int]] = {}
    for name, layer in module.named_modules():
        fused = isinstance(layer, _FUSED)
        weights = [weight for weight in layer.parameters(recurse=fused) if weight.numel() > 0]
        # A matrix comes with its layer's bias, and a norm's scale with its shift.
        vectors = [weight for weight in weights if fused or weight is getattr(layer, "bias", None)]
        for weight in weights:
            together = _bytes_of([weight, *vectors])
            if together > needs.get(id(weight), ("", 0))[1]:
                needs[id(weight)] = (name or type(layer).__name__, together)
    return needs
