"""Finding the models in a program, so that they get what `fit` gives: state that moves in order, and planned passes.

A model is any module with weights that the program calls outside another's call. The pool holds the budget without
all this, which only makes it faster. So until memory runs short, no pass is recorded.
"""

import contextlib
import functools
import shutil
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from torch_memkit import _nested
from torch_memkit._changes import plain_modes
from torch_memkit._compat import autograd
from torch_memkit._compat import modules as compat
from torch_memkit._native import _C
from torch_memkit.checkpoint._driver import PassState
from torch_memkit.checkpoint._entries import entries_in, may_begin_pass, run_pass
from torch_memkit.checkpoint._heads import head_widths
from torch_memkit.checkpoint._inputs import tensors_in
from torch_memkit.checkpoint._workload import Conditions, Workload
from torch_memkit.fitting._passes import PoolDriver
from torch_memkit.fitting._state import State
from torch_memkit.step._costs import move_cost
from torch_memkit.weights._holder import Holder
from torch_memkit.weights._rebind import make_guardable

# The logits, their log-softmax, and the gradients of both, in single precision.
_BYTES_FOR_A_LOGIT = 16
# The activations of one pass may take this part of the free disk.
_SHARES_OF_DISK = 8


class _Local(threading.local):
    in_model = False


_local = _Local()


def let_weights_join(module: nn.Module) -> None:
    """Before `to` gives them memory on a device with a budget, from where they could otherwise never move."""
    for weight in module.parameters(recurse=False):
        if not nn.parameter.is_lazy(weight) and _nested.is_plain(weight):
            make_guardable(weight)


class _Member(Holder):
    """A model in the process's account. It leaves alone what `fit` and `offload_weights` have."""

    def __init__(self, module: nn.Module, device: torch.device, account: "_C.Account") -> None:
        super().__init__(module, device)
        self.accounts[device] = account

    def take(self, tensors: Sequence[torch.Tensor], names: Sequence[Hashable]) -> None:
        ours = [i for i, tensor in enumerate(tensors) if self.account.has(tensor) or not _C.is_offloaded(tensor)]
        super().take([tensors[i] for i in ours], [names[i] for i in ours])


class _ModelDriver(PoolDriver):
    name = "torch-memkit"

    def __init__(self, model: nn.Module, device: torch.device, account: "_C.Account") -> None:
        super().__init__(account.limit(), b"", State(model, _Member(model, device, account), []))
        self.extra_flops = 0
        # How much more than the budget a pass may keep, for the pool to move. On a GPU, a plan offloads by itself.
        self._paging_room: int | None = None
        self._model_name, self._widest_head = type(model).__name__, max(head_widths(model), default=0)
        self.state.start()

    def follow(self, folder: bytes) -> None:
        self.total, self._target, self._folder = self.account.limit(), self.account.target(), folder
        if self._paging_room is None:
            is_cpu = self.state.holder.device.type == "cpu"
            self._paging_room = shutil.disk_usage(folder).free // _SHARES_OF_DISK if is_cpu else 0

    def guess_logits(self, inputs: Any) -> int:
        """Their bytes, for one row for each token. They are the one tensor that is too large before memory is short."""
        if not self._widest_head:
            return 0
        dense = (tensor for tensor in tensors_in(inputs) if not tensor.is_nested and tensor.numel() > 1)
        rows = (tensor.numel() // (tensor.shape[-1] if tensor.is_floating_point() else 1) for tensor in dense)
        return max(rows, default=0) * self._widest_head * _BYTES_FOR_A_LOGIT

    def _budget_to_begin(self, known: Sequence[Workload], is_exact: bool) -> int:
        """What a first pass would cost to recompute is not known, and has no bound. What it costs to move has one."""
        return super()._budget_to_begin(known, is_exact) + (0 if known else self._paging_room or 0)

    def _choose_budget(self, workload: Workload, conditions: Conditions) -> int:
        within, everything = super()._choose_budget(workload, conditions), workload.planner(conditions).plain.peak
        if not within < everything <= within + (self._paging_room or 0):
            return within
        out_and_back = 2 * move_cost(workload.device, everything - within, self.sizes.expected)
        return everything if out_and_back < workload.cost(conditions, within) else within

    def _describe(self, *args: Any) -> Workload:
        with _showing(f"torch-memkit: planning a pass of {self._model_name}..."):
            return super()._describe(*args)

    def _after_backward(self, state: PassState, *args: Any) -> None:
        super()._after_backward(state, *args)
        self.extra_flops += int(state.compiled.extra_flops * state.share)


@contextlib.contextmanager
def _showing(line: str) -> Iterator[None]:
    """On a terminal only, after whatever is on the line, and erased afterwards."""
    show = functools.partial(print, end="", file=sys.stderr, flush=True) if sys.stderr and sys.stderr.isatty() else len
    show(f" {line}")
    try:
        yield
    finally:
        show("\b \b" * (len(line) + 1))


class Models:
    """Those on one device. None is changed or kept alive."""

    def __init__(self, device: torch.device, account: "_C.Account") -> None:
        self._device, self._account, self.folder = device, account, b""
        self._drivers: dict[int, tuple[weakref.finalize, _ModelDriver]] = {}  # type: ignore[type-arg]
        self._extra_flops = 0
        self._lock = threading.RLock()

    @staticmethod
    def device_if_called_as_a_model(module: nn.Module) -> torch.device | None:
        if _local.in_model or not may_begin_pass() or compat.is_wrapper(module) or autograd.is_transforming():
            return None
        weight = next(module.parameters(), None)
        return weight.device if isinstance(weight, nn.Parameter) else None

    def call(self, model: nn.Module, method: compat.Call, args: compat.Args, kwargs: compat.Kwargs) -> Any:
        call: Callable[[], Any] = functools.partial(method, model, *args, **kwargs)
        _local.in_model = True
        try:
            driver = self._driver_of(model)
            is_short = self._account.has_run_short() or self._account.is_short_of(driver.guess_logits((args, kwargs)))
            if not is_short or entries_in(model):
                return call()
            driver.follow(self.folder)
            return run_pass(driver, model, call, (args, kwargs))
        finally:
            _local.in_model = False

    def take_foreign_weights(self, module: nn.Module) -> None:
        """Before they are written. Each page of a mapped file would then become memory that nothing counts."""
        member = _Member(module, self._device, self._account)
        weights = (w for w in module.parameters() if not nn.parameter.is_lazy(w) and _nested.is_plain(w) and w.is_cpu)
        with plain_modes():
            foreign = member.movable([w for w in weights if not _C.is_lazy(w) and _C.has_foreign_memory(w)])
            member.take(foreign, [id(weight) for weight in foreign])

    def take_extra_flops(self) -> int:
        with self._lock:
            total, self._extra_flops = self._extra_flops, 0
            for _, driver in list(self._drivers.values()):
                total, driver.extra_flops = total + driver.extra_flops, 0
        return total

    def stuck(self) -> dict[str, int]:
        """The state that could not move at each model's latest planned call, by name."""
        return {name: size for _, driver in list(self._drivers.values()) for name, size in driver.sizes.stuck.items()}

    def close(self) -> None:
        for finalizer, _ in list(self._drivers.values()):
            finalizer()

    def _driver_of(self, model: nn.Module) -> _ModelDriver:
        with self._lock:
            if id(model) not in self._drivers:
                driver = _ModelDriver(model, self._device, self._account)
                self._drivers[id(model)] = weakref.finalize(model, self._forget, id(model)), driver
                self._drivers[id(model)][0].atexit = False
            return self._drivers[id(model)][1]

    def _forget(self, key: int) -> None:
        _, driver = self._drivers.pop(key)
        self._extra_flops += driver.extra_flops
        driver.state.step_aside()
