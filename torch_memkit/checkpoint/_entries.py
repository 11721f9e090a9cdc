"""The calls of a model that begin a pass: its `forward`, or whatever a loop calls in its place."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from torch_memkit._compat import autograd
from torch_memkit._compat import modules as compat
from torch_memkit._native import _C
from torch_memkit._overrides import Override, Overrides, overrides_of
from torch_memkit._warn import warn
from torch_memkit.checkpoint._driver import Driver
from torch_memkit.checkpoint._example import state_restored


class _Local(threading.local):
    in_call = False  # Then the outer call has decided for all those inside it.
    example_for: Driver | None = None


_local = _Local()


class Entries:
    def __init__(self, model: nn.Module, driver: Driver, *, replaces_all: bool = False) -> None:
        """It replaces an earlier budget of the model's, and with `replaces_all` those of its parts too."""
        self.driver = driver
        overrides = []
        self._replaced: list[Entries] = []
        for module, name in _methods(model):
            others = [o.around for o in overrides_of(module, name) if isinstance(o.around, _Entry)]
            if module is model or replaces_all:
                self._replaced += [other.entries for other in others if other.is_root]
            elif any(other.is_root for other in others):
                continue  # It has a budget of its own.
            overrides.append(Override(module, name, _Entry(self, is_root=module is model)))
        self._overrides = Overrides(overrides)

    def install(self) -> None:
        self._overrides.install()

    def replace_earlier(self) -> None:
        for entries in self._replaced:
            entries.remove()
        self._replaced = []

    def remove(self) -> None:
        self._overrides.remove()
        self.driver.close()

    def run_example(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        _local.example_for = self.driver
        try:
            with torch.inference_mode(False), torch.enable_grad():
                self.driver.give_storage(model, (args, kwargs))
                with state_restored(model):
                    model(*args, **kwargs)
        finally:
            _local.example_for = None


def entries_in(model: nn.Module) -> list[Entries]:
    """Those of the budgets that have been given to the model or to its parts."""
    found = (override.around for module in model.modules() for override in overrides_of(module, "forward"))
    return [entry.entries for entry in found if isinstance(entry, _Entry) and entry.is_root]


def _methods(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Torch's own layers are left alone deep in a model, where calling one by itself is no pass to speak of."""
    if getattr(model, "automatic_optimization", False):  # Lightning's. Otherwise the step runs `backward` too.
        yield model, "training_step"
    seen, unread = {model}, [(model, True)]
    while unread:
        module, is_top = unread.pop()
        has_forward = type(module).forward is not nn.Module.forward or "forward" in vars(module)
        children = [child for child in module.children() if not isinstance(child, torch.jit.ScriptModule)]
        if module is model or (
            has_forward and (is_top or children or not type(module).__module__.startswith("torch."))
        ):
            yield module, "forward"
        unread += [(child, is_top and (module is model or not has_forward)) for child in children if child not in seen]
        seen.update(children)


class _Entry:
    def __init__(self, entries: Entries, is_root: bool) -> None:
        self.entries, self.is_root = entries, is_root

    def note_replica(self) -> None:
        self.entries.driver.tell(
            f"{self.entries.driver.name} holds no budget under nn.DataParallel, which runs plain copies of the model. "
            "The Trainer uses that when it sees several GPUs. Show it one with CUDA_VISIBLE_DEVICES=0, or start a "
            "process for each GPU with torchrun."
        )

    def __call__(self, module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if self.is_root and torch.is_grad_enabled():
                _warn_of_compiling(self.entries.driver.name)
            return method(*args, **kwargs)
        if not may_begin_pass() or not (torch.is_grad_enabled() or self.entries.driver.serves_inference):
            return method(*args, **kwargs)
        if torch.is_grad_enabled() and not autograd.saved_tensor_hooks_are_free():
            self.entries.driver.tell(
                f"{self.entries.driver.name} does nothing under other saved-tensor hooks or torch.func."
            )
        return run_pass(self.entries.driver, module, functools.partial(method, *args, **kwargs), (args, kwargs))


def may_begin_pass() -> bool:
    """In a backward pass, it is torch's own checkpointing that calls."""
    return not (_local.in_call or _C.Pass.is_recording() or torch.jit.is_tracing() or autograd.in_backward())  # type: ignore[attr-defined]


def run_pass(driver: Driver, module: nn.Module, call: Callable[[], Any], inputs: Any) -> Any:
    _local.in_call = True
    try:
        if not torch.is_grad_enabled():
            return driver.run_without_grad(module, call, inputs)
        if autograd.saved_tensor_hooks_are_free():
            return driver.run(module, call, inputs, _local.example_for is driver)
        return call()
    finally:
        _local.in_call = False


@compat.runs_while_compiling
def _warn_of_compiling(tool: str) -> None:
    if not torch.compiler.is_exporting():
        warn(f"{tool} cannot plan the activations of a model that is compiled as a whole. Compile its layers instead.")
