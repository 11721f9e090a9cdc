"""The limits of a fitted model, and telling the user when its budget cannot be met."""

import gc
from collections.abc import Callable
from typing import Any

import torch

from torch_memkit._native import _C
from torch_memkit._native.records import Shortfall
from torch_memkit._sizes import BudgetError, format_minimum, format_size
from torch_memkit.checkpoint._driver import PassState
from torch_memkit.checkpoint._workload import Conditions, Workload
from torch_memkit.fitting._loading import own_loaded_tensors
from torch_memkit.fitting._overflow import describe_overflow
from torch_memkit.fitting._passes import PoolDriver
from torch_memkit.fitting._state import State, weakly
from torch_memkit.weights._offloading import Offloading, Options

# Memory that cannot move is named once it takes this part of the budget.
_WORTH_NAMING = 16
# The smallest budget that is named leaves this part for the scalars and the loss around what has been measured.
_MARGIN = 8
# Borrowed pages take about this much real memory themselves, so in a smaller budget no operator can overflow.
_SMALLEST_THAT_OVERFLOWS = 32 << 20


class FitDriver(PoolDriver):
    name = "fit"

    def __init__(
        self, limits_on: Callable[[torch.device], tuple[int | None, Options]], offloading: Offloading, state: State
    ) -> None:
        """`limits_on` gives the budget on a device, or None if it is "min", and the options of its account."""
        total, options = limits_on(offloading.device)
        super().__init__(total, options.folder, state)
        self._limits_on, self.offloading, self._has_run = limits_on, offloading, False
        offloading.after_move = weakly(self.take_limits)

    @property
    def limit(self) -> int:
        """The budget, or what "min" has come to."""
        accounts = self.offloading.accounts.values()
        return self.total or max((account.limit() for account in accounts), default=self.budget)

    def take_limits(self) -> None:
        """Of the device that the model is on now. A default budget is another on each device."""
        offloading = self.offloading
        self.total, offloading.options = self._limits_on(offloading.device)
        self.account.set_limit(offloading.options.budget, may_rise=self.total is None)
        self.account.set_terms(folder=offloading.options.folder, ceiling=self._ceiling)
        self._target = self.account.target()

    @property
    def _ceiling(self) -> int:
        """An operator that needs more runs on memory outside the device's. With 0, none does."""
        return self.total if self.total is not None and self.total >= _SMALLEST_THAT_OVERFLOWS else 0

    def begin(self) -> None:
        self.offloading.start(self.offloading.movable(self.state.own_weights()))
        self.state.endings.callback(own_loaded_tensors(weakly(self._account_on)))
        self.state.start()
        self._count(is_training=False)
        self._prepare_allocator(self.offloading.device, 0, 0)

    def step_aside(self) -> None:
        self.offloading.step_aside()
        self.state.step_aside()

    def run(self, model: torch.nn.Module, call: Callable[[], Any], inputs: Any, is_example: bool = False) -> Any:
        with self._lock:
            if self.latest is not None and not self.state.has_optimizer:
                self.state.note_step()  # The loop may update the weights by itself.
        output = super().run(model, call, inputs, is_example)
        # Planning has run each kind of backward node, so the pool has seen their needs. It has not seen their sums.
        largest_sum = self.latest.workload.largest_sum if self.latest else 0
        self._check_budget(Shortfall(largest_sum + self.sizes.immovable, "the sum of one tensor's gradients"))
        self._has_run = True
        return output

    def run_without_grad(self, model: torch.nn.Module, call: Callable[[], Any], inputs: Any) -> Any:
        output = super().run_without_grad(model, call, inputs)
        self._check_budget()
        self._has_run = True
        if not self.state.has_optimizer:
            self.state.note_step()
        return output

    def _after_step(self) -> None:
        super()._after_step()
        self._check_budget()

    def _count(self, is_training: bool) -> None:
        super()._count(is_training)
        if self._has_much_stuck() and "stuck" not in self._told:
            gc.collect()  # An address may be held by garbage alone, as after `pickle.dumps`.
            super()._count(is_training)
        self.offloading.count_immovable(self.sizes.outside_pool)
        if self._has_much_stuck():
            stuck = self.sizes.stuck
            names = ", ".join(sorted(stuck, key=stuck.__getitem__, reverse=True)[:3])
            self.tell(
                f"fit cannot move {format_size(sum(stuck.values()))}, which stays resident and counts against the "
                f"budget: {names}{f' and {len(stuck) - 3} more' if len(stuck) > 3 else ''}. Other code has their "
                "addresses, as arrays, CUDA graphs, and aliases or a DDP wrapper from before the call of fit do.",
                "stuck",
            )

    def _has_much_stuck(self) -> bool:
        return self.total is not None and sum(self.sizes.stuck.values()) > self.total // _WORTH_NAMING

    def _check_budget(self, foreseen: Shortfall | None = None) -> None:
        """Raises at the model's first call if some work could not keep to the budget. Later, the job goes on."""
        if overflowed := self.account.take_overflowed_operators():
            self.tell(f"fit: {describe_overflow(overflowed, self.offloading.device)}", "overflow")
        need, operator = max(self.account.take_shortfall(), foreseen if foreseen and not self._ceiling else (0, ""))
        if self.total is None or need <= self.total:
            return
        cause = f"{operator or 'a tensor that is made outside any operator'} needs {format_size(need)} at once"
        if self.sizes.immovable > need // _WORTH_NAMING:
            cause += f", with {format_size(self.sizes.immovable)} that cannot move"
        if not self._has_run and not self._ceiling:
            raise BudgetError.on(
                self.offloading.device,
                f"a budget of {format_size(self.total)} is too small for this model and input: {cause}, and the "
                f"smallest budget that works is {format_minimum(need + need // _MARGIN)}.",
            )
        advice = "Raise the budget to that size, or use a smaller input."
        self.tell(f"fit goes over its budget of {format_size(self.total)}: {cause}. {advice}", "larger")

    def _budget_for(self, workload: Workload, conditions: Conditions) -> int:
        super()._budget_for(workload, conditions)
        if self.total is None:
            # Beside the plan, state has the room that the account began with, to pass through.
            limit = self.budget + self.sizes.immovable + self.offloading.options.budget
            self.account.set_limit(max(limit, self.account.limit()), may_rise=True)
        return self.budget

    def _after_backward(self, state: PassState, recorded: "_C.Pass", dropped: int, creates_graph: bool) -> None:
        super()._after_backward(state, recorded, dropped, creates_graph)
        if self.offloading.accounts:  # The plan may have been removed since the forward pass.
            self._check_budget()
