"""Sharing one budget between a pass and the model's state, by what recomputing and moving cost."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_memkit._compat import cublas
from torch_memkit._compat import optimizers as compat
from torch_memkit._native import _C
from torch_memkit._sizes import BudgetError, format_minimum, format_size
from torch_memkit.checkpoint._driver import Driver
from torch_memkit.checkpoint._inputs import tensors_in
from torch_memkit.checkpoint._workload import Conditions, Missing, Workload
from torch_memkit.fitting._state import State, weakly
from torch_memkit.step._costs import move_cost
from torch_memkit.weights._offloading import Options

# State always has this part of the budget. An operator on more borrows from the pass, whose plan counts that.
SHARES = 16
# The offloader's own limit, for a budget that is not known yet.
UNLIMITED = 1 << 50
# A byte of state that stays saves about so many copies in a step.
_MOVES_PER_STEP = 3
_SPLITS_TRIED = 3
# "min" takes this part more than the least, if that halves the recomputing.
_EASING = 32


class FitDriver(Driver):
    name, serves_inference = "fit", True

    def __init__(self, limits_on: Callable[[torch.device], tuple[int | None, Options]], state: State) -> None:
        """`limits_on` gives the budget on a device, or None if it is "min", and the options of its offloader."""
        self._limits_on, self.state = limits_on, state
        self.total, options = limits_on(state.offloading.device)
        super().__init__(self.total, offload=True, folder=options.folder)
        self.least_room = 0
        self.movable = self.fixed = self.room = 0
        self.peak_without_grad: int | None = None
        self._largest_without_grad = 0
        self._has_run = False
        self._splits: weakref.WeakKeyDictionary[Workload, tuple[object, int]] = weakref.WeakKeyDictionary()
        state.before_step = weakly(self.leave_room_for_optimizer)
        state.offloading.after_move = weakly(self.take_limits)

    def take_limits(self) -> None:
        """Of the device that the model is on now. A default budget is another on each device."""
        offloading = self.state.offloading
        self.total, offloading.options = self._limits_on(offloading.device)
        self.least_room = offloading.options.largest_own_need or 0
        self._give_state(self.total or self.least_room)

    def begin(self) -> None:
        self._count(is_training=False)
        self._make_room(self.state.offloading.device, 0, 0)

    def run(self, model: torch.nn.Module, call: Callable[[], Any], inputs: Any, is_example: bool = False) -> Any:
        with self._lock:
            if self.latest is not None and not self.state.has_optimizer:
                self.state.note_step()  # The loop may update the weights by itself.
            self.state.is_under_ddp = compat.is_under_ddp()
            self._count(is_training=True)
        output = super().run(model, call, inputs, is_example)
        self._has_run = True
        return output

    def run_without_grad(self, model: torch.nn.Module, call: Callable[[], Any], inputs: Any) -> Any:
        """Nothing is saved, so there is nothing to plan. The state makes room for what such calls have taken."""
        device, size = self.state.offloading.device, sum(tensor.numel() for tensor in tensors_in(inputs))
        with self._lock:
            self._count(is_training=False)
            known = self.peak_without_grad if size <= self._largest_without_grad else None
            budget = (
                self._budget_to_begin([], False)
                if known is None
                else min(known + known // 4, self._most() or UNLIMITED)
            )
            self._make_room(device, budget, budget)
            heads = self._heads_of(model, list(model.parameters()), frozenset())
        output, peak = _C.run_unrecorded(device, heads, call)
        self.peak_without_grad, self._largest_without_grad = (
            max(peak, self.peak_without_grad or 0),
            max(size, self._largest_without_grad),
        )
        workspace = cublas.bytes_of_each_product(device)
        self._check(peak, workspace if peak >= workspace else 0)
        self._has_run = True
        if not self.state.has_optimizer:
            self.state.note_step()
        return output

    def _count(self, is_training: bool) -> None:
        self.state.update()
        self.movable, self.fixed, stuck = self.state.sizes(is_training)
        if self.total is not None and sum(stuck.values()) > self.least_room:
            names = ", ".join(sorted(stuck, key=stuck.__getitem__, reverse=True)[:3])
            self.tell(
                f"fit cannot move {format_size(sum(stuck.values()))}, which stays resident and counts against the "
                f"budget: {names}{f' and {len(stuck) - 3} more' if len(stuck) > 3 else ''}. They are sharded, or other "
                "code has their addresses, as aliases, DDP, torch.compile and custom kernels do.",
                "stuck",
            )

    def _check(self, need: int, workspace: int, advice: str = "") -> None:
        """An error at the first step. Later, the job goes on."""
        most = self._most()
        if most is None or self.total is None:
            return
        # A budget with no room for cuBLAS's workspace leaves it outside.
        if need - workspace <= most:
            return
        smallest = format_minimum(-(-(need + self.fixed) * SHARES // (SHARES - 1)) + 1)
        if not self._has_run:
            figures = f"a budget of {self.total} bytes is too small for this model and input"
            raise BudgetError.on(
                self.state.offloading.device, f"{figures}: the smallest budget that works is {smallest}.{advice}"
            )
        self.tell(
            f"fit goes over its budget of {format_size(self.total)} for this input, and runs it in {smallest}.",
            "larger",
        )

    def _most(self) -> int | None:
        return None if self.total is None else max(self.total - self.fixed - min(self.least_room, self.movable), 1)

    def _budget_for_heads(self) -> int:
        if self.total is None:
            return 0
        usable = max(self.total - self.fixed, 0)
        return max(usable - self.movable, usable // 2)

    def _budget_to_begin(self, known: Sequence[Workload], is_exact: bool) -> int:
        planned = max((workload.budget for workload in known), default=0)
        if (is_exact and planned) or self.total is None:
            return planned
        spare, most = self.total - self.fixed - self.movable, self._most() or 0
        # Planning takes room too. State gives way only if it is not going to stay anyway.
        guess = self.movable + cublas.bytes_of_each_product(self.state.offloading.device)
        return spare if spare >= (planned or guess) else min(2 * planned, most) or most

    def _budget_for(self, workload: Workload, conditions: Conditions) -> int:
        key = conditions, self.movable, self.fixed
        if workload not in self._splits or self._splits[workload][0] != key:
            self._splits[workload] = key, self._split(workload, conditions)
        self.budget = workload.budget = self._splits[workload][1]
        return self.budget

    def _split(self, workload: Workload, conditions: Conditions) -> int:
        """The pass's share."""
        most, plain = self._most(), workload.planner(conditions).plain.peak
        if most is not None and self.total is not None and plain <= (spare := self.total - self.fixed - self.movable):
            return plain + min(plain // 8, spare - plain)
        least = workload.smallest_budget(conditions)
        self._check(least, workload.product_workspace, workload.advice)
        if most is None or self.total is None:
            # With no room for one more checkpoint, each layer is recomputed from the input, at a quadratic cost.
            eased = least + (least + self.least_room) // _EASING
            return eased if 2 * workload.cost(conditions, eased) < workload.cost(conditions, least) else least
        if least >= most:
            return least
        usable, device = self.total - self.fixed, self.state.offloading.device
        low, high = max(least, usable - self.movable), min(plain, most)

        def moving(budget: int) -> int:
            return _MOVES_PER_STEP * move_cost(device, max(self.movable - (usable - budget), 0))

        costs: dict[int, int] = {}
        shares = {low + max(high - low, 0) * index // _SPLITS_TRIED for index in range(_SPLITS_TRIED + 1)}
        for budget in sorted(shares, reverse=True):
            recomputing = workload.cost(conditions, budget)
            costs[budget] = recomputing + moving(budget)
            # A smaller share recomputes no less, and its plan is the slowest to make.
            if recomputing + moving(low) >= min(costs.values()):
                break
        return min(costs, key=costs.__getitem__)

    def _make_room(self, device: torch.device, left: int, budget: int) -> None:
        self._give_state(self.least_room if self.total is None else self.total - self.fixed - budget)
        super()._make_room(device, left, budget)

    def leave_room_for_optimizer(self) -> None:
        """No pass runs meanwhile, so the state may take a part of its share."""
        usable = self.budget + self.least_room if self.total is None else self.total - self.fixed
        offloading = self.state.offloading
        offloading.offloader.set_reserved(offloading.options.budget - max(usable - min(self.budget, usable // 2), 0))

    def _give_state(self, room: int) -> None:
        self.room, offloading = max(room, self.least_room), self.state.offloading
        offloading.offloader.set_reserved(max(offloading.options.budget - self.room, 0))

    def _missing_gradients(self, parameters: Sequence[torch.nn.Parameter]) -> Missing:
        """Each leaves the pass as soon as it is made."""
        return frozenset()

    def _report_excess(self, peak: int, budget: int, cause: str) -> None:
        whole = peak + self.fixed - self.state.set_aside + min(self.movable, self.room)
        if self.total is not None and whole > self.total + self.total // SHARES and budget <= (self._most() or 0):
            super()._report_excess(whole, self.total, cause)
