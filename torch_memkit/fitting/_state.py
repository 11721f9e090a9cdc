"""A model's state, which is all that outlives a pass: finding it, and handing it to the pool as it appears."""

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torch_memkit import _compat, _nested
from torch_memkit._changes import plain_modes
from torch_memkit._compat import optimizers as compat
from torch_memkit._compat.integrations import fsdp
from torch_memkit._native import _C
from torch_memkit.weights._holder import Holder
from torch_memkit.weights._offloading import bytes_of

WEIGHTS, GRADIENTS, OPTIMIZER, BUFFERS = "Weights", "Gradients", "Optimizer state", "Buffers"
# A smaller buffer is not worth moving.
_SMALLEST_BUFFER = 16 << 10


class Sizes(NamedTuple):
    """In bytes, with the gradients that are yet to come."""

    movable: int
    expected: int  # The same, with the two moments of an optimizer that has not stepped yet.
    immovable: int
    outside_pool: int  # Of the immovable bytes, those that the pool does not count by itself.
    largest: int  # Of one movable tensor.
    stuck: dict[str, int]  # The immovable tensors that a user would expect to move, by name.


class State:
    def __init__(self, model: nn.Module, holder: Holder, earlier: Sequence["State"]) -> None:
        """It takes the place of the `earlier` ones, and knows the optimizers that they have found."""
        self.holder = holder
        self.has_plain_buckets = False
        self.after_step: Callable[[], None] = lambda: None
        self.moved_bytes: int | None = None
        self.fetched_bytes = self._moved_before = self._fetched_before = 0
        self._weights: dict[int, tuple[str, nn.Parameter]] = {}
        self._hooks: dict[int, Any] = {}  # By a weight's id.
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet(
            optimizer for state in earlier for optimizer in state.optimizers
        )
        self._latest_with_gradient: nn.Parameter | None = None
        self._sharded: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._shards: dict[str, nn.Parameter] = {}
        self._shard_ids: set[int] = set()
        self._sees_inside_subclasses: _C.SeeingInsideSubclasses | None = None
        self._find_shards(model)
        self.endings = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, self.endings.close)

    def own_weights(self) -> list[nn.Parameter]:
        """Without FSDP2's shards."""
        model = self.holder.module()
        assert model is not None
        return [weight for _, weight in self._find_weights(model).values()]

    def start(self) -> None:
        self.endings.callback(_remove_all, self._hooks)
        self.endings.callback(register_optimizer_step_pre_hook(weakly(self._before_step)).remove)
        self.endings.callback(register_optimizer_step_post_hook(weakly(self._after_step)).remove)
        self.endings.callback(compat.hear_of_loaded_state(self._take_loaded))
        self.update()
        for optimizer in self.optimizers:
            self._take_optimizer_state(optimizer)

    def followers(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each gradient and tensor of an optimizer that is in the pool, with its weight."""
        pairs = [(w.grad, w) for _, w in self._weights.values() if w.grad is not None]
        return [pair for pair in (*pairs, *self._optimizer_state()) if _C.is_offloaded(pair[0])]

    def step_aside(self) -> None:
        """Lets go of the model, and leaves its tensors where they are."""
        self._finalizer()
        self._weights, self._shards, self._shard_ids, self.optimizers = {}, {}, set(), weakref.WeakSet()
        self._sees_inside_subclasses = None

    def update(self) -> None:
        """Between passes, takes the tensors that the program has put in the model, or has stopped sharing."""
        model = self.holder.module()
        assert model is not None
        self.holder.account.take_addresses_back()
        self._find_shards(model)
        earlier, self._weights = self._weights, self._find_weights(model)
        for key in (earlier.keys() - self._weights.keys()) & self._hooks.keys():
            self._hooks.pop(key).remove()
        weights = [weight for _, weight in self._weights.values() if not nn.parameter.is_lazy(weight)]
        buffers = {name: t for name, t in model.named_buffers() if self._is_dense(t) and t.nbytes >= _SMALLEST_BUFFER}
        self._take({id(weight): weight for weight in weights} | buffers)
        self._take_inner_tensors(model, [*weights, *self._shards.values()])
        for weight in weights:
            if weight.requires_grad and id(weight) not in self._hooks:
                self._hooks[id(weight)] = weight.register_post_accumulate_grad_hook(weakly(self._on_gradient))
            self._take_gradient(weight)

    def by_kind(self) -> dict[str, dict[str, torch.Tensor]]:
        """Each tensor on the device, by name."""
        model = self.holder.module()
        weights = {**dict(self._weights.values()), **self._shards}
        names = {id(weight): name for name, weight in weights.items()}
        kinds: dict[str, Mapping[str, torch.Tensor]] = {
            WEIGHTS: weights,
            GRADIENTS: {f"{name}.grad": w.grad for name, w in weights.items() if w.grad is not None},
            OPTIMIZER: {f"the state of {names[id(w)]} ({i})": t for i, (t, w) in enumerate(self._optimizer_state())},
            BUFFERS: dict(model.named_buffers()) if model else {},
        }
        device = self.holder.device
        return {
            kind: {name: t for name, t in _unwrapped(tensors) if t.device == device} for kind, tensors in kinds.items()
        }

    def sizes(self, is_training: bool) -> Sizes:
        kinds = self.by_kind()
        stuck = {
            name: bytes_of([tensor])
            for kind in (WEIGHTS, GRADIENTS, OPTIMIZER)
            for name, tensor in kinds[kind].items()
            if (not _C.is_offloaded(tensor) or _C.is_exposed(tensor)) and tensor.numel() > 1
        }
        tensors = [tensor for kind in kinds.values() for tensor in kind.values()]
        cells = {_C.storage_id(tensor): tensor for tensor in tensors if _C.is_offloaded(tensor)}.values()
        movable = [_C.storage_bytes(tensor) for tensor in cells if not _C.is_exposed(tensor)]
        exposed = sum(_C.storage_bytes(tensor) for tensor in cells if _C.is_exposed(tensor))
        outside = bytes_of(tensor for tensor in tensors if not _C.is_offloaded(tensor))
        trained = {name: w for name, w in kinds[WEIGHTS].items() if is_training and w.requires_grad}
        movable += [weight.nbytes for weight in trained.values() if weight.grad is None]
        for shard in self._shards.values() if is_training else ():
            if shard.requires_grad and shard.grad is None:
                is_movable = all(map(_C.is_offloaded, _nested.dense_tensors(shard)))
                movable += [bytes_of([shard])] * is_movable
                outside += bytes_of([shard]) * (not is_movable)
        if self.has_plain_buckets:
            outside += stuck.setdefault("DDP's buckets", sum(weight.nbytes for weight in trained.values()))
        moments = 0 if self.has_optimizer else 2 * sum(weight.nbytes for weight in trained.values())
        return Sizes(sum(movable), sum(movable) + moments, outside + exposed, outside, max(movable, default=0), stuck)

    def note_step(self) -> None:
        moved = sum(account.moved_bytes() for account in self.holder.accounts.values())
        self.moved_bytes, self._moved_before = moved - self._moved_before, moved
        fetched = sum(account.fetched_bytes() for account in self.holder.accounts.values())
        self.fetched_bytes, self._fetched_before = fetched - self._fetched_before, fetched

    @property
    def has_optimizer(self) -> bool:
        return len(self.optimizers) > 0

    def _find_shards(self, model: nn.Module) -> None:
        """FSDP2 puts gathered weights in the place of its own for the length of a pass."""
        sharded = [module for module in model.modules() if hasattr(module, "unshard") and hasattr(module, "reshard")]
        if sharded:
            prefixes = {module: f"{name}." if name else "" for name, module in model.named_modules()}
            self._sharded = weakref.WeakSet(part for module in sharded for part in module.modules())
            self._shards = {prefixes.get(part, "") + name: shard for part, name, shard in fsdp.sharded_weights(model)}
            self._shard_ids = set(map(id, self._shards.values()))

    def _take_inner_tensors(self, model: nn.Module, weights: Sequence[torch.Tensor]) -> None:
        """Those of the weights that are wrapper subclasses, as shards and quantized weights are."""
        wrappers = [weight for weight in weights if _compat.inner_tensors(weight) is not None]
        if not wrappers:
            return
        self._sees_inside_subclasses = self._sees_inside_subclasses or _C.SeeingInsideSubclasses()
        self._take({(id(w), i): inner for w in wrappers for i, inner in enumerate(_nested.dense_tensors(w))})

        def to_cell(shard: torch.Tensor) -> torch.Tensor:
            copy = shard.detach().clone()
            self._take({id(copy): copy})
            return copy

        if self._shards:
            with plain_modes():
                fsdp.move_shards(model, self.holder.device, to_cell)

    def _find_weights(self, model: nn.Module) -> dict[int, tuple[str, nn.Parameter]]:
        found: dict[int, tuple[str, nn.Parameter]] = {}
        earlier = dict(self._weights.values())
        for prefix, module in model.named_modules():
            for name, weight in () if module in self._sharded else module.named_parameters(prefix, recurse=False):
                # `functional_call` puts other tensors in the weights' places for the length of a call.
                if (own := weight if isinstance(weight, nn.Parameter) else earlier.get(name)) is not None:
                    found.setdefault(id(own), (name, own))
        return found

    def _take(self, tensors: Mapping[Any, torch.Tensor]) -> None:
        """Those that are on the device, can move, and are not state yet. A name stands for one thing in each step."""
        holder = self.holder
        names = {id(tensor): name for name, tensor in tensors.items()}
        new = [tensor for tensor in tensors.values() if tensor.device == holder.device and not holder.has(tensor)]
        if new:
            with plain_modes():
                new = holder.movable(new)
                holder.take(new, [names[id(tensor)] for tensor in new])

    def _on_gradient(self, weight: nn.Parameter) -> None:
        # A gradient is born in the pool, unless a foreign kernel has made it. Then the engine still shares its memory
        # now, so it is taken when the next one comes.
        self._take_gradient(weight)
        if weight.grad is not None:
            _C.take_norm_ahead(weight.grad)
        previous, self._latest_with_gradient = self._latest_with_gradient, weight
        if previous is not None and previous is not weight:
            self._take_gradient(previous)

    def _take_gradient(self, weight: torch.Tensor) -> None:
        gradient = weight.grad
        if gradient is None or self.holder.has(gradient) or not self._is_dense(gradient):
            return
        if _C.is_offloaded(gradient):
            self.holder.take([gradient], [(id(weight), "grad")])
        else:  # If another thread is adding to it now, that thread's hook takes it.
            del gradient
            _C.unless_accumulating(weight, functools.partial(self._take_plain_gradient, weight))

    def _take_plain_gradient(self, weight: torch.Tensor) -> None:
        gradient = weight.grad
        if gradient is None or gradient.requires_grad or _C.has_other_owners(gradient):
            return
        if _C.guard_gradient(weight, gradient, _compat.impl_swapper()):
            self._take({(id(weight), "grad"): gradient})

    def _is_dense(self, tensor: torch.Tensor) -> bool:
        is_plain = not nn.parameter.is_lazy(tensor) and _nested.is_plain(tensor)
        return is_plain and tensor.device == self.holder.device and tensor.numel() > 0

    def _is_own(self, weight: torch.Tensor) -> bool:
        return id(weight) in self._weights or id(weight) in self._shard_ids

    def _optimizer_state(
        self, only: torch.optim.Optimizer | None = None
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor, with its weight. By default, of all optimizers."""
        for optimizer in self.optimizers if only is None else [only]:
            for weight, state in optimizer.state.items():
                if self._is_own(weight):
                    tensors = [leaf for leaf in _nested.leaves(state) if isinstance(leaf, torch.Tensor)]
                    yield from ((tensor, weight) for tensor in _nested.dense_tensors(tensors))

    def _take_optimizer_state(self, optimizer: torch.optim.Optimizer) -> None:
        counts: collections.Counter[int] = collections.Counter()
        tensors = {}
        for tensor, weight in self._optimizer_state(optimizer):
            if self._is_dense(tensor) and tensor.numel() > 1 and not tensor.requires_grad:
                counts[id(weight)] += 1
                tensors[id(weight), id(optimizer), counts[id(weight)]] = tensor
        self._take(tensors)

    def _take_loaded(self, weight: torch.Tensor, value: torch.Tensor) -> None:
        if id(weight) in self._weights and self._is_dense(value) and value.numel() > 1:
            self._take({(id(weight), "loaded"): value})

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if self._is_own(weight)]
        if not weights:
            return
        self.optimizers.add(optimizer)
        self.holder.account.take_addresses_back()
        self._take_optimizer_state(optimizer)
        for weight in weights:
            self._take_gradient(weight)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if optimizer in self.optimizers:
            self._take_optimizer_state(optimizer)
            self.note_step()
            self.after_step()


def _unwrapped(tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """With the tensors inside a wrapper subclass in its place, and without torch's weights of unknown shape."""
    for name, tensor in tensors.items():
        if (inner := _compat.inner_tensors(tensor)) is not None:
            yield from _unwrapped({f"{name}.{part}": each for part, each in inner.items()})
        elif not nn.parameter.is_lazy(tensor):
            yield name, tensor


def _remove_all(hooks: dict[int, Any]) -> None:
    while hooks:
        hooks.popitem()[1].remove()


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """For hooks, which must not keep the model alive."""
    reference = weakref.WeakMethod(method)
    return lambda *args: None if (alive := reference()) is None else alive(*args)


def resident_bytes(tensors: Sequence[torch.Tensor]) -> int:
    return _C.resident_bytes(tensors) + bytes_of(tensor for tensor in tensors if not _C.is_offloaded(tensor))
