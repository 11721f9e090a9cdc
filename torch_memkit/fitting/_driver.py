"""Planning the passes of a fitted model, and telling the user when its budget cannot be met.

The budget is not shared out ahead. The pool holds it whatever runs, and state has all the room that a pass is not using
at the moment. A plan only makes the step faster, by recomputing where the pool would have to move bytes. So the one
choice here is how much a plan may use: all of the budget, or only what is left when all state stays resident.
"""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_memkit._compat import optimizers as compat
from torch_memkit._native import _C
from torch_memkit._native.records import Shortfall
from torch_memkit._sizes import BudgetError, format_minimum, format_size
from torch_memkit.checkpoint._driver import Driver, PassState
from torch_memkit.checkpoint._workload import Conditions, Missing, Workload
from torch_memkit.fitting._state import Sizes, State, weakly
from torch_memkit.step._costs import move_cost
from torch_memkit.weights._offloading import Options

# A byte of state that stays saves about so many copies in a step.
_MOVES_PER_STEP = 3
# A plan takes this part more than the least, if that halves the recomputing.
_EASING = 32
# Memory that cannot move is named once it takes this part of the budget.
_WORTH_NAMING = 16
# The smallest budget that is named leaves this part for the scalars and the loss around what has been measured.
_MARGIN = 8


class FitDriver(Driver):
    name, serves_inference = "fit", True

    def __init__(self, limits_on: Callable[[torch.device], tuple[int | None, Options]], state: State) -> None:
        """`limits_on` gives the budget on a device, or None if it is "min", and the options of its account."""
        self._limits_on, self.state = limits_on, state
        self.total, options = limits_on(state.offloading.device)
        super().__init__(self.total, offload=True, folder=options.folder)
        self.sizes = Sizes(0, 0, 0, 0, {})
        self.peak_without_grad: int | None = None
        self._has_run, self._target = False, 0
        self._choices: weakref.WeakKeyDictionary[Workload, tuple[object, int]] = weakref.WeakKeyDictionary()
        state.after_step = weakly(self._check_budget)
        state.offloading.after_move = weakly(self.take_limits)

    @property
    def account(self) -> "_C.Account":
        return self.state.offloading.account

    @property
    def limit(self) -> int:
        """The budget, or what "min" has come to."""
        accounts = self.state.offloading.accounts.values()
        return self.total or max((account.limit() for account in accounts), default=self.budget)

    def take_limits(self) -> None:
        """Of the device that the model is on now. A default budget is another on each device."""
        offloading = self.state.offloading
        self.total, offloading.options = self._limits_on(offloading.device)
        self.account.set_limit(offloading.options.budget, may_rise=self.total is None)
        self._target = self.account.target()

    def begin(self) -> None:
        self._count(is_training=False)
        self._prepare_allocator(self.state.offloading.device, 0, 0)

    def run(self, model: torch.nn.Module, call: Callable[[], Any], inputs: Any, is_example: bool = False) -> Any:
        with self._lock:
            if self.latest is not None and not self.state.has_optimizer:
                self.state.note_step()  # The loop may update the weights by itself.
            self.state.is_under_ddp = compat.is_under_ddp()
            self._count(is_training=True)
        output = super().run(model, call, inputs, is_example)
        # Planning has run each kind of backward node, so the pool has seen their needs. It has not seen their sums.
        largest_sum = self.latest.workload.largest_sum if self.latest else 0
        self._check_budget(Shortfall(largest_sum + self.sizes.immovable, "the sum of one tensor's gradients"))
        self._has_run = True
        return output

    def run_without_grad(self, model: torch.nn.Module, call: Callable[[], Any], inputs: Any) -> Any:
        """Nothing is saved, so there is nothing to plan."""
        with self._lock:
            self._count(is_training=False)
            self._prepare_allocator(self.state.offloading.device, 0, 0)
            heads = self._heads_of(model, list(model.parameters()), frozenset())
        output, peak = _C.run_unrecorded(self.account, heads, call)
        self.peak_without_grad = max(peak, self.peak_without_grad or 0)
        self._check_budget()
        self._has_run = True
        if not self.state.has_optimizer:
            self.state.note_step()
        return output

    def _count(self, is_training: bool) -> None:
        self.state.update()
        self.sizes = self.state.sizes(is_training)
        if self._has_much_stuck() and "stuck" not in self._told:
            gc.collect()  # An address may be held by garbage alone, as after `pickle.dumps`.
            self.state.update()
            self.sizes = self.state.sizes(is_training)
        self.state.offloading.count_immovable(self.sizes.outside_pool)
        if self._has_much_stuck():
            stuck = self.sizes.stuck
            names = ", ".join(sorted(stuck, key=stuck.__getitem__, reverse=True)[:3])
            self.tell(
                f"fit cannot move {format_size(sum(stuck.values()))}, which stays resident and counts against the "
                f"budget: {names}{f' and {len(stuck) - 3} more' if len(stuck) > 3 else ''}. They are sharded, or other "
                "code has their addresses, as arrays, older aliases, DDP, torch.compile and custom kernels do.",
                "stuck",
            )

    def _has_much_stuck(self) -> bool:
        return self.total is not None and sum(self.sizes.stuck.values()) > self.total // _WORTH_NAMING

    def _check_budget(self, foreseen: Shortfall | None = None) -> None:
        """Raises at the model's first call if some work could not keep to the budget. Later, the job goes on."""
        need, operator = max(self.account.take_shortfall(), foreseen or Shortfall(0, ""))
        if self.total is None or need <= self.total:
            return
        cause = f"{operator or 'a tensor that is made outside any operator'} needs {format_size(need)} at once"
        if self.sizes.immovable > need // _WORTH_NAMING:
            cause += f", with {format_size(self.sizes.immovable)} that cannot move"
        if not self._has_run:
            raise BudgetError.on(
                self.state.offloading.device,
                f"a budget of {self.total} bytes is too small for this model and input: {cause}, and the smallest "
                f"budget that works is {format_minimum(need + need // _MARGIN)}.",
            )
        self.tell(f"fit goes over its budget of {format_size(self.total)}: {cause}.", "larger")

    def _account_on(self, device: torch.device) -> "_C.Account | None":
        return self.account if device == self.state.offloading.device else None

    def _most(self) -> int | None:
        return None if self.total is None else max(self._target - self.sizes.immovable, 1)

    def _budget_for_heads(self) -> int:
        """The pass's own tensors have this much room beside any one weight."""
        return max((self._most() or 0) - self.sizes.largest, 0)

    def _budget_to_begin(self, known: Sequence[Workload], is_exact: bool) -> int:
        planned = max((workload.budget for workload in known), default=0)
        return planned if (is_exact and planned) or self.total is None else self._budget_for_heads()

    def _budget_for(self, workload: Workload, conditions: Conditions) -> int:
        key = conditions, self.sizes.movable, self.sizes.immovable
        if workload not in self._choices or self._choices[workload][0] != key:
            self._choices[workload] = key, self._choose_budget(workload, conditions)
        self.budget = workload.budget = self._choices[workload][1]
        if self.total is None:
            # Beside the plan, state has the room that the account began with, to pass through.
            limit = self.budget + self.sizes.immovable + self.state.offloading.options.budget
            self.account.set_limit(max(limit, self.account.limit()), may_rise=True)
        return self.budget

    def _choose_budget(self, workload: Workload, conditions: Conditions) -> int:
        """The most that the plan may use. If even the least is more than the budget, the pool moves the rest."""
        most = self._most() or 0
        beside_state = most - self.sizes.movable
        if workload.planner(conditions).plain.peak <= beside_state:
            return beside_state
        least = workload.smallest_budget(conditions)
        # With no room for one more checkpoint, each layer is recomputed from the input, at a quadratic cost.
        eased = least + least // _EASING
        if most < eased:
            is_worth_it = 2 * workload.cost(conditions, eased) < workload.cost(conditions, max(least, most))
            return eased if is_worth_it else max(least, most)
        if beside_state < least:
            return most
        # On average, half of the room that the plan may take from the state is in use.
        displaced = (min(most, workload.planner(conditions).plain.peak) - beside_state) // 2
        moving = _MOVES_PER_STEP * move_cost(workload.device, displaced)
        state_stays = workload.cost(conditions, beside_state) <= workload.cost(conditions, most) + moving
        return beside_state if state_stays else most

    def _prepare_allocator(self, device: torch.device, left: int, budget: int) -> None:
        """On the CPU, the account tells the arena what to expect."""
        if device.type != "cpu":
            super()._prepare_allocator(device, left, budget)

    def _missing_gradients(self, parameters: Sequence[torch.nn.Parameter]) -> Missing:
        """Each becomes state, and so leaves the pass, as soon as it is made."""
        return frozenset()

    def _after_backward(self, state: PassState, recorded: "_C.Pass", dropped: int, creates_graph: bool) -> None:
        super()._after_backward(state, recorded, dropped, creates_graph)
        if self.state.offloading.accounts:  # The plan may have been removed since the forward pass.
            self._check_budget()

    def _report_excess(self, peak: int, budget: int, cause: str) -> None:
        """What a pass takes beyond its plan, the pool has made room for."""
