"""Running forward passes under a budget, and choosing the plan of each backward pass.

The model's Python runs once for each call. A pass that has not been seen before keeps what fits, is planned when it
ends, and makes up for what it lacks by running operators again.
"""

import collections
import contextlib
import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_memkit import _cards, _nested
from torch_memkit._compat.saved_hooks import hooks_outside_transforms
from torch_memkit._device import ExpandableSegments
from torch_memkit._native import _C
from torch_memkit._native.records import Heads
from torch_memkit._sizes import format_size
from torch_memkit._warn import warn
from torch_memkit.checkpoint._heads import head_widths
from torch_memkit.checkpoint._inputs import Inputs, device_of, tensors_in
from torch_memkit.checkpoint._workload import CompiledPlan, Conditions, Missing, Workload
from torch_memkit.step._backward_memory import searches_for_algorithms
from torch_memkit.step._costs import Link, prices_on
from torch_memkit.streams._transfer import start_engine

MOST_WORKLOADS = 256
_MOST_FORWARD_PLANS = 4
_NO_LIMIT = 2**60
_OVER = "over the budget"


@dataclasses.dataclass
class PassState:
    """What one pass is doing."""

    workload: Workload
    conditions: Conditions
    planned: CompiledPlan
    compiled: CompiledPlan  # The planned one, unless the forward pass kept something else.
    readings: "_C.Readings | None"  # None for an example.
    greedy_peak: int | None  # As measured, if its forward pass had no plan and kept all that fitted.
    held: frozenset[int] | None = None  # By the program, once the backward pass has begun.
    can_learn: bool = True
    budget: int = 0
    share: float = 1  # Of the workload's size, if the plan is borrowed.
    forward_peak: int = 0
    forward_budget: int = 0  # Before it had a plan.
    measured_peak: int | None = None
    searches: bool = False  # cuDNN tries its algorithms, with memory that no budget covers.


class Driver:
    name, serves_inference = "auto_checkpoint", False

    def __init__(self, budget: int | None, offload: bool, folder: bytes = b"") -> None:
        """With no budget, it takes the least in which every pass so far fits."""
        self.budget, self._is_least, self._offload, self._folder = budget or 0, budget is None, offload, folder
        self._heads: weakref.WeakKeyDictionary[torch.nn.Module, tuple[int, list[int]]] = weakref.WeakKeyDictionary()
        self._largest_whole = _NO_LIMIT  # Of logits.
        self.latest: PassState | None = None
        self._workloads: collections.OrderedDict[int, tuple[Inputs, Workload]] = collections.OrderedDict()
        self._told: set[str] = set()
        self._arena: _C.ArenaUse | None = None
        self._segments: ExpandableSegments | None = None
        self._locks: dict[int, threading.RLock] = {}

    @property
    def _lock(self) -> threading.RLock:
        """Around planning. A forked child has its own, since the thread that held its parent's is not there."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def close(self) -> None:
        if self._segments is not None:
            torch.accelerator.empty_cache()
        self._arena = self._segments = None

    def tell(self, message: str, kind: str | None = None) -> None:
        """Once for each kind."""
        if (kind or message) not in self._told:
            self._told.add(kind or message)
            warn(message)

    @staticmethod
    def give_storage(model: torch.nn.Module, inputs: Any) -> None:
        """Weights that are still lazy would otherwise be born inside the pass, and count against its budget."""
        tensors = [*model.parameters(), *model.buffers(), *tensors_in(inputs)]
        for tensor in _nested.dense_tensors([tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]):
            if _C.is_lazy(tensor) and not _C.is_offloaded(tensor):
                _C.materialize(tensor)

    def run(self, model: torch.nn.Module, call: Callable[[], Any], inputs: Any, is_example: bool = False) -> Any:
        parameters, tensors = list(model.parameters()), list(tensors_in(inputs))
        device = device_of([*parameters, *tensors])
        if device.type == "meta":
            return call()
        if _C.is_capturing(device):  # Generators cannot be copied there, and a graph keeps its memory anyway.
            self.tell(f"{self.name} does nothing during CUDA graph capture.")
            return call()
        self.give_storage(model, tensors)
        described, missing = Inputs.of(model, tensors, device), self._missing_gradients(parameters)
        with self._lock:
            known = [] if is_example else self._known_workloads(described)
            expected = [(workload, self._expect(workload, missing)) for workload in known]
            found = [w.compiled_plan(conditions, self._budget_for(w, conditions)) for w, conditions in expected]
            plans = [plan[1] for plan in found if plan]
            budget = self._budget_to_begin(known, any(other == described for other, _ in self._workloads.values()))
            self._prepare_allocator(device, budget, budget)
            heads = self._heads_of(model, parameters, missing)
        recorded = _C.Pass(device, budget, plans, is_example, heads, self._account_on(device))
        with contextlib.closing(recorded):
            with hooks_outside_transforms(recorded.pack, _C.Saved.unpack):
                output = call()
            recorded.stop()
            if not recorded.has_ops():
                return output
            with self._lock:
                signature = recorded.signature(sizes=True)
                is_new = signature not in self._workloads
                workload = self._lender(recorded) if is_new else self._workloads.pop(signature)[1]
                if is_new and workload is not None:
                    state = self._begin(recorded, workload, missing, is_example)
                    state.can_learn, state.share = False, sum(recorded.sizes()) / sum(workload.sizes)
                else:
                    if workload is None:
                        workload = self._describe(recorded, list(tensors_in(output)), parameters, missing, device)
                        signature = recorded.signature(sizes=True)
                    self._workloads[signature] = described, workload
                    if len(self._workloads) > MOST_WORKLOADS:
                        self._workloads.popitem(last=False)
                    state = self._begin(recorded, workload, missing, is_example)
            state.forward_peak, state.forward_budget = recorded.highest(), budget
            state.searches = searches_for_algorithms(device) and (is_new or state.share < 1)
            recorded.on_backward(functools.partial(self._before_backward, state, parameters))
        return output

    def run_without_grad(self, model: torch.nn.Module, call: Callable[[], Any], inputs: Any) -> Any:
        return call()

    # What `fit` decides otherwise, since it shares its budget with the model's state.

    def _account_on(self, device: torch.device) -> "_C.Account | None":
        """The account of the pool that a pass on `device` is charged to."""
        return None

    def _budget_to_begin(self, known: Sequence[Workload], is_exact: bool) -> int:
        return self.budget

    def _budget_for(self, workload: Workload, conditions: Conditions) -> int:
        if self._is_least:
            workload.budget = workload.smallest_budget(conditions)
            self.budget = max(workload.budget, *(other.budget for _, other in self._workloads.values()))
        elif workload.product_workspace and not workload.compiled_plan(conditions, self.budget):
            # A budget with no room for cuBLAS's workspace leaves it outside, as a torch that keeps the workspace does.
            smallest = workload.smallest_budget(conditions)
            return smallest if smallest - workload.product_workspace <= self.budget else self.budget
        return self.budget

    def _budget_for_heads(self) -> int:
        return 0 if self._is_least else self.budget

    def _link_of(self, device: torch.device) -> Link:
        return Link(prices_on(device).copied_byte)

    def _most(self) -> int | None:
        """The most bytes that one pass may use, or None if the budget is "min"."""
        return None if self._is_least else self.budget

    def _prepare_allocator(self, device: torch.device, left: int, budget: int) -> None:
        """For a pass that may take so much more than it has."""
        start_engine(device)
        if _C.is_dry_thread():
            return
        if device.type == "cpu":
            self._arena = self._arena or _C.ArenaUse()
            # A little over, so that blocks of changing sizes mostly find warm pages.
            self._arena.expect(min(left + budget // 10, _NO_LIMIT) or _NO_LIMIT)
        else:
            self._segments = self._segments or ExpandableSegments(device)

    def _missing_gradients(self, parameters: Sequence[torch.nn.Parameter]) -> Missing:
        return frozenset(
            (index, 0 if torch.nn.parameter.is_lazy(weight) else sum(t.nbytes for t in _nested.dense_tensors(weight)))
            for index, weight in enumerate(parameters)
            if weight.requires_grad and weight.is_leaf and weight.grad is None
        )

    def _report_excess(self, peak: int, budget: int, cause: str) -> None:
        if not self._is_least:
            figures = f"a peak of {format_size(peak)}, over the budget of {format_size(budget)}"
            self.tell(f"{self.name} measured {figures}. {cause}", _OVER)

    def _heads_of(self, model: torch.nn.Module, weights: Sequence[torch.nn.Parameter], missing: Missing) -> Heads:
        if model not in self._heads or self._heads[model][0] != len(weights):
            self._heads[model] = len(weights), head_widths(model)
        widths = self._heads[model][1]
        trained = [w for w in weights if w.requires_grad and not torch.nn.parameter.is_lazy(w)] if widths else []
        gradients = sum(nbytes for _, nbytes in missing), max((w.numel() * w.itemsize for w in trained), default=0)
        rates = _cards.rates_of(weights[0].device) if widths else None
        flops_for_a_byte = rates.flops / rates.link if rates else 0
        return Heads(widths, self._budget_for_heads(), *gradients, self._largest_whole, self._folder, flops_for_a_byte)

    def _describe(
        self,
        recorded: "_C.Pass",
        outputs: Sequence[torch.Tensor],
        parameters: Sequence[torch.nn.Parameter],
        missing: Missing,
        device: torch.device,
    ) -> Workload:
        """Logits that fitted whole when they were made may leave no room to recompute. Then they move out."""
        indices = {id(parameter): index for index, parameter in enumerate(parameters)}
        link = self._link_of(device) if self._offload and device.type != "cpu" else None
        has_pool = self._account_on(device) is not None
        describe = functools.partial(Workload, recorded, outputs, indices, device, link, has_pool)
        workload, most = describe(), self._most()
        if (
            not workload.holds_logits
            or most is None
            or workload.smallest_budget(self._expect(workload, missing)) <= most
        ):
            return workload
        if (nbytes := recorded.move_logits_out()) is None:
            return workload
        self._largest_whole = min(self._largest_whole, nbytes - 1)
        return describe()

    def _lender(self, recorded: "_C.Pass") -> Workload | None:
        """The smallest workload whose plans serve this pass too, which then runs nothing to be planned."""
        operators, sizes = recorded.signature(sizes=False), recorded.sizes()
        lenders = [workload for _, workload in self._workloads.values() if workload.can_lend(operators, sizes)]
        return min(lenders, key=lambda workload: sum(workload.sizes), default=None)

    def _expect(self, workload: Workload, missing: Missing) -> Conditions:
        latest = self.latest
        drops_outputs = latest is not None and latest.held is not None and latest.held <= latest.workload.losses
        return workload.expect(missing, self._most(), drops_outputs)

    def _plan(self, workload: Workload, conditions: Conditions) -> tuple[CompiledPlan, int]:
        budget = self._budget_for(workload, conditions)
        found = workload.compiled_plan(conditions, budget)
        if found is None:
            raise workload.refusal(conditions, budget)
        workload.budget = workload.budget if self._is_least else budget
        return found[0], budget

    def _begin(self, recorded: "_C.Pass", workload: Workload, missing: Missing, is_example: bool) -> PassState:
        conditions = self._expect(workload, missing)
        planned, budget = self._plan(workload, conditions)
        compiled = planned if is_example else _from_here(recorded, workload, conditions, planned, budget)
        recorded.leave_to_pool(workload.left_to_pool_by(compiled.plan))
        readings = None if is_example else recorded.follow(compiled.native)
        self.latest = PassState(
            workload, conditions, planned, compiled, readings, recorded.greedy_peak(), budget=budget
        )
        self._prepare_allocator(workload.device, max(budget - recorded.current(), 1), budget)
        return self.latest

    def _before_backward(
        self, state: PassState, parameters: Sequence[torch.nn.Parameter], recorded: "_C.Pass", keeps_graph: bool
    ) -> None:
        """Checks, at the start of each backward pass, what the end of the forward pass had to assume."""
        workload, conditions, compiled = state.workload, state.conditions, state.compiled
        is_first, held = state.held is None, frozenset(recorded.held_by_program()) - workload.left_to_pool
        state.held = held
        # A gradient that was dropped since the forward pass began comes back without raising the peak.
        dropped = sum(nbytes for _, nbytes in self._missing_gradients(parameters) - conditions.missing)
        state.can_learn &= is_first and not keeps_graph and not dropped and not state.searches
        with self._lock:
            workload.note_held(held)
            if not held <= conditions.held:
                conditions = conditions._replace(held=held)
                compiled, state.budget = self._plan(workload, conditions)
                self._prepare_allocator(workload.device, max(state.budget - recorded.current(), 1), state.budget)
            compiled = _from_here(recorded, workload, conditions, compiled, state.budget)
            if keeps_graph and not compiled.extra_flops:
                retained = held | {workload.graph.buffer_of[value] for value in compiled.plan.kept}
                if workload.planner(conditions._replace(held=retained)).plain.peak <= state.budget:
                    compiled = CompiledPlan(workload.graph, compiled.plan, drop=False)
        if compiled is not state.compiled or not is_first:
            state.conditions, state.compiled, state.readings = conditions, compiled, recorded.follow(compiled.native)
        _C.after_backward(functools.partial(self._after_backward, state, recorded, dropped, torch.is_grad_enabled()))

    def _after_backward(self, state: PassState, recorded: "_C.Pass", dropped: int, creates_graph: bool) -> None:
        recorded.check_digests()
        rows = state.readings.rows() if state.readings else []
        peak = max([recorded.take_peak(), *(max(row.peak_before, row.own_peak) for row in rows)]) - dropped
        state.measured_peak = max(peak, state.forward_peak)
        if state.forward_peak > max(state.forward_budget, state.budget):
            peak = state.measured_peak
        conditions, is_over = (
            state.conditions._replace(held=state.held or frozenset()),
            peak > state.budget and not state.searches,
        )
        with self._lock:
            if is_over and state.share < 1:
                state.workload.may_lend = False
            is_news = (is_over and _OVER not in self._told) or not state.workload.is_measured(conditions.missing)
            if state.can_learn and is_news:
                budget = self._most() and state.budget
                state.workload.learn(conditions, state.compiled, rows, budget, not is_over)
        if is_over:
            cause = "Work outside the pass, such as the loss or another forward pass, leaves too little room."
            if creates_graph:
                cause = "With create_graph=True the backward pass saves tensors of its own, which are all kept."
            elif state.workload.logits:
                cause += " Reading all of the logits, or an operator that has no method for pieces, makes them whole."
            self._report_excess(peak, state.budget, cause)

    def _known_workloads(self, inputs: Inputs) -> list[Workload]:
        """The latest with these very inputs, or else with the nearest larger ones, or else with the largest."""
        alike = [
            (other, workload) for other, workload in reversed(self._workloads.values()) if other.kind == inputs.kind
        ]
        larger = [(other, workload) for other, workload in alike if other.covers(inputs)]
        nearest = (
            min(other.size for other, _ in larger) if larger else max((other.size for other, _ in alike), default=0)
        )
        return [workload for other, workload in larger or alike if other.size == nearest][:_MOST_FORWARD_PLANS]


def _from_here(
    recorded: "_C.Pass", workload: Workload, conditions: Conditions, compiled: CompiledPlan, budget: int
) -> CompiledPlan:
    present = workload.present(recorded)
    if compiled.plan.kept <= present:
        return compiled
    return CompiledPlan(workload.graph, workload.planner(conditions).restart(compiled.plan, budget, present))
