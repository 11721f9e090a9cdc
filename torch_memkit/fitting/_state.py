"""A model's state, which is all that outlives a pass: finding it, and handing it to the offloader as it appears."""

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torch_memkit import _compat, _nested
from torch_memkit._changes import plain_modes
from torch_memkit._compat import optimizers as compat
from torch_memkit._native import _C
from torch_memkit.weights._offloading import Offloading, bytes_of

WEIGHTS, GRADIENTS, OPTIMIZER, BUFFERS = "Weights", "Gradients", "Optimizer state", "Buffers"


class State:
    def __init__(self, model: nn.Module, offloading: Offloading) -> None:
        self.offloading = offloading
        self.is_under_ddp = False
        self.set_aside = 0  # Of the bytes that cannot move, those that a pass may show as its own.
        self.before_step: Callable[[], None] = lambda: None
        self.moved_bytes: int | None = None
        self._moved_before = 0
        self._weights: dict[int, tuple[str, nn.Parameter]] = {}
        self._taken: dict[int, int] = {}  # By a weight's id, the storage that the offloader gave it.
        self._hooks: dict[int, Any] = {}
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._latest_gradient: nn.Parameter | None = None
        # FSDP puts gathered weights in the place of its own for the length of a pass.
        sharded = [module for module in model.modules() if hasattr(module, "unshard") and hasattr(module, "reshard")]
        self._sharded = weakref.WeakSet(part for module in sharded for part in module.modules())
        own = self._own_weights(model)
        self._shards = {name: weight for name, weight in model.named_parameters() if id(weight) not in own}
        self._shard_ids = set(map(id, self._shards.values()))
        self._endings = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, self._endings.close)

    def start(self) -> None:
        model = self.offloading.module()
        assert model is not None
        self.offloading.start(self.offloading.movable([w for _, w in self._own_weights(model).values()]))
        self._taken = {id(w): _C.storage_id(w) for w in model.parameters() if _C.is_offloaded(w)}
        self._endings.callback(register_optimizer_step_pre_hook(weakly(self._before_step)).remove)
        self._endings.callback(register_optimizer_step_post_hook(weakly(self._after_step)).remove)
        self._endings.callback(compat.hear_of_loaded_state(self._take_loaded))
        self.update()

    def remove(self, lazily: bool | None) -> None:
        pairs = [(w.grad, w) for _, w in self._weights.values() if w.grad is not None]
        self.offloading.remove(
            [pair for pair in (*pairs, *self._optimizer_state()) if _C.is_offloaded(pair[0])], lazily=lazily
        )
        self._finalizer()
        self._weights, self._shards, self._shard_ids, self._optimizers = {}, {}, set(), weakref.WeakSet()

    def update(self) -> None:
        """Between passes. A weight whose address has been taken stays where it is."""
        model = self.offloading.module()
        assert model is not None
        self._weights = self._own_weights(model)
        weights = [weight for _, weight in self._weights.values() if not nn.parameter.is_lazy(weight)]
        with plain_modes():
            unseen = [w for w in weights if not _C.is_offloaded(w) and self._taken.get(id(w)) != _C.storage_id(w)]
            new = self.offloading.movable([weight for weight in unseen if weight.device == self.offloading.device])
            self.offloading.take(new, [id(weight) for weight in new])
            self._taken.update({id(w): _C.storage_id(w) for w in weights if _C.is_offloaded(w)})
            for weight in weights:
                if weight.requires_grad and self._hooks.get(id(weight)) != self._taken.get(id(weight), 0):
                    self._hooks[id(weight)] = self._taken.get(id(weight), 0)
                    self._endings.callback(weight.register_post_accumulate_grad_hook(weakly(self._on_gradient)).remove)
                self._take_gradient(weight, owners=1)
        self.offloading.offloader.set_in_optimizer(False)

    def by_kind(self) -> dict[str, dict[str, torch.Tensor]]:
        """Each tensor on the device, by name."""
        model = self.offloading.module()
        weights = {**dict(self._weights.values()), **self._shards}
        names = {id(weight): name for name, weight in weights.items()}
        kinds: dict[str, Mapping[str, torch.Tensor]] = {
            WEIGHTS: weights,
            GRADIENTS: {f"{name}.grad": w.grad for name, w in weights.items() if w.grad is not None},
            OPTIMIZER: {f"the state of {names[id(w)]} ({i})": t for i, (t, w) in enumerate(self._optimizer_state())},
            BUFFERS: dict(model.named_buffers()) if model else {},
        }
        device = self.offloading.device
        return {
            kind: {name: t for name, t in tensors.items() if not nn.parameter.is_lazy(t) and t.device == device}
            for kind, tensors in kinds.items()
        }

    def sizes(self, is_training: bool) -> tuple[int, int, dict[str, int]]:
        """The bytes that can move and those that cannot, with the gradients to come, and what is stuck."""
        kinds = self.by_kind()
        stuck = {
            name: bytes_of([tensor])
            for kind in (WEIGHTS, GRADIENTS, OPTIMIZER)
            for name, tensor in kinds[kind].items()
            if not _C.is_offloaded(tensor) and tensor.numel() > 1
        }
        tensors = [tensor for kind in kinds.values() for tensor in kind.values()]
        movable = sum({_C.storage_id(t): _C.storage_bytes(t) for t in tensors if _C.is_offloaded(t)}.values())
        fixed = bytes_of(tensor for tensor in tensors if not _C.is_offloaded(tensor))
        trained = {name: w for name, w in kinds[WEIGHTS].items() if is_training and w.requires_grad}
        movable += sum(w.nbytes for name, w in trained.items() if w.grad is None and name not in self._shards)
        fixed += bytes_of(w for name, w in trained.items() if w.grad is None and name in self._shards)
        if self.is_under_ddp:
            fixed += stuck.setdefault("DDP's buckets", sum(weight.nbytes for weight in trained.values()))
            # DDP makes each gradient resident again for a moment.
            self.set_aside = 2 * max((weight.nbytes for weight in trained.values()), default=0)
        return movable, fixed + self.set_aside, stuck

    def note_step(self) -> None:
        moved = sum(offloader.moved_bytes() for offloader in self.offloading.offloaders.values())
        self.moved_bytes, self._moved_before = moved - self._moved_before, moved

    @property
    def has_optimizer(self) -> bool:
        return len(self._optimizers) > 0

    def _own_weights(self, model: nn.Module) -> dict[int, tuple[str, nn.Parameter]]:
        found: dict[int, tuple[str, nn.Parameter]] = {}
        earlier = dict(self._weights.values())
        for prefix, module in model.named_modules():
            for name, weight in () if module in self._sharded else module.named_parameters(prefix, recurse=False):
                # `functional_call` puts other tensors in the weights' places for the length of a call.
                if (own := weight if isinstance(weight, nn.Parameter) else earlier.get(name)) is not None:
                    found.setdefault(id(own), (name, own))
        return found

    def _on_gradient(self, weight: nn.Parameter) -> None:
        # The engine still holds the tensor that it has just made the gradient.
        self._take_gradient(weight, owners=2)
        # DDP takes each gradient's address right after this hook, to compare it, and keeps nothing.
        if self.is_under_ddp and (latest := self._latest_gradient) is not None and latest is not weight:
            self._take_gradient(latest, owners=1)
        self._latest_gradient = weight

    def _take_gradient(self, weight: nn.Parameter, owners: int) -> None:
        """If another thread is adding to the gradient now, that thread's hook takes it."""
        if weight.grad is not None and not _C.is_offloaded(weight.grad):
            _C.unless_accumulating(weight, functools.partial(self._take_idle_gradient, weight, owners))

    def _take_idle_gradient(self, weight: nn.Parameter, owners: int) -> None:
        gradient = weight.grad
        if gradient is None or _C.is_offloaded(gradient) or not self._is_dense(gradient) or gradient.requires_grad:
            return
        had_address_taken = _C.can_be_lazy(gradient) and not _C.is_lazy(gradient) and not self.is_under_ddp
        if had_address_taken or _C.count_owners(gradient) > owners or gradient.nbytes != _C.storage_bytes(gradient):
            return
        with plain_modes():
            if _C.guard_gradient(weight, gradient, _compat.impl_swapper()):
                self.offloading.take([gradient], [(id(weight), "grad")])

    def _is_dense(self, tensor: torch.Tensor) -> bool:
        return _nested.is_plain(tensor) and tensor.device == self.offloading.device and tensor.numel() > 0

    def _is_own(self, weight: torch.Tensor) -> bool:
        return id(weight) in self._weights or id(weight) in self._shard_ids

    def _optimizer_state(
        self, only: torch.optim.Optimizer | None = None
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor, with its weight. By default, of all optimizers."""
        for optimizer in self._optimizers if only is None else [only]:
            for weight, state in optimizer.state.items():
                if self._is_own(weight):
                    yield from ((t, weight) for t in _nested.leaves(state) if isinstance(t, torch.Tensor))

    def _take_optimizer_state(self, optimizer: torch.optim.Optimizer) -> None:
        counts: collections.Counter[int] = collections.Counter()
        names = {}
        for tensor, weight in self._optimizer_state(optimizer):
            if self._is_dense(tensor) and tensor.numel() > 1 and not tensor.requires_grad:
                counts[id(weight)] += 1
                names[id(tensor)] = tensor, (id(weight), counts[id(weight)])
        unmanaged = [t for t, _ in names.values() if not _C.can_be_lazy(t) or _C.is_lazy(t)]
        tensors = [*(t for t, _ in names.values() if _C.is_offloaded(t)), *self.offloading.movable(unmanaged)]
        with plain_modes():
            self.offloading.take(tensors, [names[id(tensor)][1] for tensor in tensors])

    def _take_loaded(self, weight: torch.Tensor, value: Any) -> Any:
        is_ours = id(weight) in self._weights and isinstance(value, torch.Tensor)
        if not is_ours or not self._is_dense(value) or value.numel() <= 1 or _C.is_offloaded(value):
            return value
        # It may be the caller's own tensor, which must stay as it is.
        with plain_modes():
            self.offloading.take([own := value.detach()], [(id(weight), "loaded")])
        return own

    def _before_step(self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if optimizer not in self._optimizers:
            if not any(self._is_own(weight) for group in optimizer.param_groups for weight in group["params"]):
                return None
            self._optimizers.add(optimizer)
            self._endings.callback(optimizer.register_state_dict_post_hook(weakly(self._export)).remove)
            self._take_optimizer_state(optimizer)
        self._enter_optimizer()
        # A closure runs a whole pass, whose tensors are not the optimizer's.
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": functools.partial(self._run_closure, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], functools.partial(self._run_closure, args[1]), *args[2:]), kwargs
        return None

    def _enter_optimizer(self) -> None:
        for _, weight in self._weights.values() if self.is_under_ddp else ():
            self._take_gradient(weight, owners=1)
        self.before_step()
        self.offloading.offloader.set_in_optimizer(True)

    def _run_closure(self, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.offloading.offloader.set_in_optimizer(False)
        loss = closure(*args, **kwargs)
        self._enter_optimizer()
        return loss

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if optimizer in self._optimizers:
            self.offloading.offloader.set_in_optimizer(False)
            self._take_optimizer_state(optimizer)
            self.note_step()

    def _export(self, _: torch.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        """With aliases, as a model's state dict has. The offloader can tell when those are gone."""
        state = _nested.map_tensors(lambda tensor: tensor.detach() if _C.is_offloaded(tensor) else tensor, state)
        self.offloading.offloader.note_export()
        return state


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """For hooks, which must not keep the model alive."""
    reference = weakref.WeakMethod(method)
    return lambda *args: None if (alive := reference()) is None else alive(*args)


def resident_bytes(offloading: Offloading, tensors: Sequence[torch.Tensor]) -> int:
    managed = sum(offloader.resident_bytes(tensors) for offloader in offloading.offloaders.values())
    return managed + bytes_of(tensor for tensor in tensors if not _C.is_offloaded(tensor))
