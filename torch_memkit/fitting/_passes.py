"""Planning the passes of a model whose state is in the pool.

The budget is not shared out ahead. The pool holds it whatever runs, and state has all the room that a pass is not using
at the moment. A plan only makes the step faster, by recomputing where the pool would have to move bytes. So the one
choice here is how much a plan may use: all of the budget, or only what is left when all state stays resident.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_memkit._compat.integrations import ddp
from torch_memkit._native import _C
from torch_memkit.checkpoint._driver import Driver
from torch_memkit.checkpoint._workload import Conditions, Missing, Workload
from torch_memkit.dry_run import _run as dry_run
from torch_memkit.fitting._forecast import forecast
from torch_memkit.fitting._state import Sizes, State, weakly
from torch_memkit.step._costs import Link, move_cost

# A byte of state that stays saves about so many copies in a step.
_MOVES_PER_STEP = 3
# A plan takes this part more than the least, if that halves the recomputing.
_EASING = 32


class PoolDriver(Driver):
    serves_inference = True

    def __init__(self, total: int | None, folder: bytes, state: State) -> None:
        """With no total, the budget is "min"."""
        super().__init__(total, offload=True, folder=folder)
        self.total, self.state = total, state
        self.sizes = Sizes(0, 0, 0, 0, 0, {})
        self.peak_without_grad: int | None = None
        self._target = 0
        state.after_step = weakly(self._after_step)
        self._choices: weakref.WeakKeyDictionary[Workload, tuple[object, int]] = weakref.WeakKeyDictionary()

    @property
    def account(self) -> "_C.Account":
        return self.state.holder.account

    def run(self, model: torch.nn.Module, call: Callable[[], Any], inputs: Any, is_example: bool = False) -> Any:
        with self._lock:
            self.state.has_plain_buckets = ddp.has_buckets_outside_pool()
            self._count(is_training=True)
        return super().run(model, call, inputs, is_example)

    def run_without_grad(self, model: torch.nn.Module, call: Callable[[], Any], inputs: Any) -> Any:
        """Nothing is saved, so there is nothing to plan."""
        with self._lock:
            self._count(is_training=False)
            self._prepare_allocator(self.state.holder.device, 0, 0)
            heads = self._heads_of(model, list(model.parameters()), frozenset())
        output, peak = _C.run_unrecorded(self.account, heads, call)
        self.peak_without_grad = max(peak, self.peak_without_grad or 0)
        return output

    def forecast(self) -> str | None:
        """How long the latest step's copies take, if it had any."""
        state = self.state
        if not state.moved_bytes or self.latest is None:
            return None
        return forecast(self.latest, state.holder.device, state.moved_bytes, state.fetched_bytes, self.sizes.movable)

    def _after_step(self) -> None:
        if run := dry_run.current():
            run.notes.forecast = self.forecast()

    def _count(self, is_training: bool) -> None:
        self.state.update()
        self.sizes = self.state.sizes(is_training)

    def _account_on(self, device: torch.device) -> "_C.Account | None":
        return self.account if device == self.state.holder.device else None

    def _most(self) -> int | None:
        return None if self.total is None else max(self._target - self.sizes.immovable, 1)

    def _link_of(self, device: torch.device) -> Link:
        state = self.sizes.expected
        return Link(move_cost(device, 1 << 20, state) >> 20, is_free=state <= (self._most() or 0))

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
        # An accelerator's copies need room on their way in and out, or its kernels wait for them.
        if workload.device.type != "cpu":
            most = max(most - 2 * self.account.window(), eased, beside_state)
        if beside_state < least:
            return most
        # On average, half of the room that the plan may take from the state is in use.
        displaced = (min(most, workload.planner(conditions).plain.peak) - beside_state) // 2
        moving = _MOVES_PER_STEP * move_cost(workload.device, displaced, self.sizes.movable)
        state_stays = workload.cost(conditions, beside_state) <= workload.cost(conditions, most) + moving
        return beside_state if state_stays else most

    def _prepare_allocator(self, device: torch.device, left: int, budget: int) -> None:
        """On the CPU, the account tells the arena what to expect."""
        if device.type != "cpu":
            super()._prepare_allocator(device, left, budget)

    def _missing_gradients(self, parameters: Sequence[torch.nn.Parameter]) -> Missing:
        """Each becomes state, and so leaves the pass, as soon as it is made."""
        return frozenset()

    def _report_excess(self, peak: int, budget: int, cause: str) -> None:
        """What a pass takes beyond its plan, the pool has made room for."""
