"""A module's weights in an account of the pool: handing them over, following `.to()`, and giving them back."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from torch_memkit import _nested
from torch_memkit._changes import plain_modes, to_the_end
from torch_memkit._compat import cublas
from torch_memkit._compat import modules as compat
from torch_memkit._compat.integrations import Integrations
from torch_memkit._device import Device, accelerator_device, share_of_free
from torch_memkit._native import _C
from torch_memkit._overrides import Override, Overrides, overrides_of
from torch_memkit.lazy import lazy_alloc, materialize
from torch_memkit.streams._transfer import start_engine
from torch_memkit.weights._holder import Holder
from torch_memkit.weights._mapped import load_without_touching_mappings
from torch_memkit.weights._rebind import rebind
from torch_memkit.weights._saving import SavingPatches, save_within_budget

_CACHE_HEADROOM = 4


class Options(NamedTuple):
    budget: int
    prefetch: int
    owns_results: bool = False
    folder: bytes = b""


class _Origin(NamedTuple):
    tensor: torch.Tensor
    device: torch.device
    was_lazy: bool


class Offloading(Holder):
    """The module refers to this, so nobody else has to."""

    def __init__(
        self, module: nn.Module, device: torch.device, options: Options, earlier: Sequence["Offloading"] = ()
    ) -> None:
        """It takes the place of the `earlier` ones, whose tensors it will give back to where those found them."""
        super().__init__(module, device)
        self.options = options
        self._claim: _C.Claim | None = None
        self._patches: tuple[SavingPatches, Integrations] | None = None
        self.origins = {id(t): _Origin(t, t.device, _C.is_lazy(t)) for t in (*module.parameters(), *module.buffers())}
        for other in earlier:
            self.origins |= {key: origin for key, origin in other.origins.items() if key in self.origins}
        self._conversions = 0
        self.after_move: Callable[[], None] = lambda: None  # Before the new device has any weight to manage.
        converted = [
            module,
            *(part for part in list(module.modules())[1:] if next(part.parameters(False), None) is not None),
        ]
        converting = (Override(part, compat.CONVERTING_METHOD, self._convert) for part in converted)
        overrides = [Override(module, "load_state_dict", load_without_touching_mappings), *converting]
        if hasattr(type(module), "save_pretrained"):
            overrides.append(Override(module, "save_pretrained", save_within_budget))
        self._overrides = Overrides(overrides)

    @staticmethod
    def all_in(module: nn.Module) -> list["Offloading"]:
        overrides = ((part, o) for part in module.modules() for o in overrides_of(part, compat.CONVERTING_METHOD))
        found = ((part, getattr(override.around, "__self__", None)) for part, override in overrides)
        return [owner for part, owner in found if isinstance(owner, Offloading) and owner.module() is part]

    def start(self, weights: Sequence[torch.Tensor]) -> None:
        """All or nothing. The module's other tensors move to the device as they are."""
        module = self.module()
        assert module is not None
        try:
            with plain_modes():
                self.take(weights, [id(weight) for weight in weights])
                others = [t for t in (*module.parameters(), *module.buffers()) if not self.has(t)]
                if any(tensor.device != self.device for tensor in others):
                    materialize(others, device=self.device)
            self._overrides.install()
        except BaseException:
            to_the_end(self.remove)
            raise

    @property
    def account(self) -> "_C.Account":
        if self.device not in self.accounts:
            start_engine(self.device)
            self._patches = SavingPatches.shared(), Integrations.shared()
            module, on_cpu = self.module(), self.device.type == "cpu"
            # A second copy on disk pays only if the page cache can hold it beside the first.
            needed = _CACHE_HEADROOM * bytes_of(module.parameters() if module else ())
            self.accounts[self.device] = _C.Account(
                self.device,
                may_cache=on_cpu and needed <= share_of_free(self.device),
                product_workspace=cublas.bytes_of_each_product(self.device),
                **self.options._asdict(),
            )
        return self.accounts[self.device]

    def count_immovable(self, nbytes: int) -> None:
        """These bytes of the module's tensors cannot be in the pool, and count against the budget all the same."""
        self._claim = None
        self._claim = _C.Claim(self.account, nbytes)

    def remove(self, others: Iterable[tuple[torch.Tensor, torch.Tensor]] = (), *, lazily: bool | None = None) -> None:
        """`others` are more managed tensors, each with the weight that it follows. By default what was lazy is so."""
        module = self.module()
        added = [t for t in (module.parameters() if module else ()) if id(t) not in self.origins and _C.is_offloaded(t)]
        origins = [*self.origins.values(), *(_Origin(tensor, tensor.device, False) for tensor in added)]
        origins += [_Origin(t, self.origins.get(id(w), _Origin(w, w.device, False)).device, False) for t, w in others]
        origins = [origin if lazily is None else origin._replace(was_lazy=lazily) for origin in origins]
        self.close()
        with plain_modes():
            # These stay on their storages, so ties and aliases hold.
            for origin in origins:
                if (
                    origin.tensor.device == origin.device
                    and not (origin.was_lazy and origin.tensor.is_cpu)
                    and _C.is_offloaded(origin.tensor)
                ):
                    _C.materialize(origin.tensor)
            datas = _C.release_lazily([origin.tensor.detach() for origin in origins])
            moves = []
            for origin, data in zip(origins, datas, strict=True):
                if origin.tensor.device != origin.device:
                    with lazy_alloc():
                        data = data.to(origin.device)
                    moves.append((origin.tensor, data if origin.was_lazy else materialize(data)))

            def commit() -> None:
                for tensor, data in moves:
                    rebind(tensor, data)
                self.step_aside()

            to_the_end(commit)

    def close(self) -> None:
        """Ends the budget. Nothing moves, and each tensor becomes a plain one when it is next used."""
        self._claim = None
        for account in self.accounts.values():
            account.close()

    def step_aside(self) -> None:
        """Lets go of the module, and leaves its tensors where they are."""
        self.close()
        self._overrides.remove()
        self.origins, self.accounts, self._patches = {}, {}, None

    def settle(self, changed: Sequence[torch.Tensor]) -> None:
        """After a conversion has given these weights new memory."""
        module = self.module()
        if module is not None and not self.accounts:  # They fitted so far.
            changed = list(module.parameters()) if bytes_of(module.parameters()) > self.options.budget else []
        weights = self.movable([weight for weight in changed if weight.device == self.device])
        self.take(weights, [id(weight) for weight in weights])

    def _convert(self, module: nn.Module, method: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
        """Layer by layer, so that the whole model is never resident."""
        before = {id(weight): _C.storage_id(weight) for weight in module.parameters(False)}
        self._conversions += 1
        try:
            result = method(*args, **kwargs)
        finally:
            self._conversions -= 1
        changed = [w for w in module.parameters(False) if before.get(id(w)) != _C.storage_id(w) and not self.has(w)]
        for weight in changed:
            if weight.device != self.device and (weight.is_cpu or weight.is_cuda):
                self.device, self._claim = weight.device, None
                self.origins = {key: origin._replace(device=weight.device) for key, origin in self.origins.items()}
                self.after_move()
        if self.accounts or not self._conversions:
            with plain_modes():
                self.settle(changed)
        return result


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    dense = _nested.dense_tensors([tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)])
    return sum({_C.storage_id(tensor): _C.storage_bytes(tensor) for tensor in dense}.values())


def target_of(weights: Sequence[torch.Tensor], device: Device | None) -> torch.device:
    places = {weight.device for weight in weights} or {torch.device("cpu")}
    if device is None and len(places) > 1:
        raise ValueError(f"the weights are on several devices ({', '.join(sorted(map(str, places)))}). Give `device`.")
    place = places.pop() if device is None else torch.device(device)
    if place.type == "cpu":
        if not all(weight.is_cpu for weight in weights):
            raise ValueError("to offload weights for the CPU, move the model there first.")
        return torch.device("cpu")
    accelerator = torch.device(place.type, 0) if _C.is_dry_thread() else accelerator_device(place)
    if accelerator is None or accelerator.type != "cuda":
        raise ValueError(f"weights can be offloaded for the CPU or an available CUDA device, not for {place}.")
    return accelerator
