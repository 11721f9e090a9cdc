"""`fit`, and the plan that it returns."""

import functools
import os

import torch

from torch_memkit import _supported
from torch_memkit._changes import to_the_end
from torch_memkit._device import Device
from torch_memkit._native import _C
from torch_memkit._sizes import Size, format_size, parse_budget
from torch_memkit.checkpoint._entries import Entries, entries_in
from torch_memkit.checkpoint._plan import CheckpointPlan
from torch_memkit.fitting._defaults import PREFETCH, default_budget, spill_folder
from torch_memkit.fitting._driver import FitDriver
from torch_memkit.fitting._state import State, resident_bytes
from torch_memkit.weights._offloading import Offloading, Options, bytes_of, target_of

# For the smallest budget, state passes through this part of the weights' size.
_LEAST_SHARE = 32


def fit(
    model: torch.nn.Module,
    budget: Size | None = None,
    *,
    device: Device | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
) -> "FitPlan":
    """Keep all that `model` takes on `device` within `budget`: weights, gradients, optimizer state and activations.

    In place, and the training loop stays as it is. With no budget it takes what is free, and "min" is the least that
    works. What leaves the CPU, or is too much for the host, waits in files under `spill_dir`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"fit needs a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module
    _supported.require("fit")
    for name, weight in model.named_parameters():
        if weight.is_meta:
            raise ValueError(f"{name} is on the meta device. Build the model inside memkit.lazy_alloc() instead.")
    weights = [weight for weight in model.parameters() if not torch.nn.parameter.is_lazy(weight)]
    target = target_of(weights, device)
    given = None if budget is None else parse_budget(budget)
    folder = spill_folder(spill_dir)

    earlier_fits = {each: each.driver for each in entries_in(model) if isinstance(each.driver, FitDriver)}
    earlier_offloadings = Offloading.all_in(model)
    own_bytes = bytes_of(w for w in weights if w.device == target and not _C.is_lazy(w) and not w.is_cpu)
    least_state = max(bytes_of(weights) // _LEAST_SHARE, 1)

    @functools.cache
    def limits_on(place: torch.device) -> tuple[int | None, Options]:
        total = default_budget(place, own_bytes if place == target else 0) if budget is None else given
        return total, Options(least_state if total is None else total, PREFETCH, owns_results=True, folder=folder)

    def end_earlier_budgets() -> None:
        for entries, driver in earlier_fits.items():
            driver.step_aside()
            entries.remove()
        for offloading in earlier_offloadings:
            offloading.step_aside()

    # The new account takes the tensors of earlier ones over as they are, so no alias of them is cut.
    offloading = Offloading(model, target, limits_on(target)[1], earlier_offloadings)
    state = State(model, offloading, [driver.state for driver in earlier_fits.values()])
    driver = FitDriver(limits_on, offloading, state)
    entries = Entries(model, driver, replaces_all=True)
    plan = FitPlan(entries, driver)
    try:
        driver.take_limits()
        for earlier in earlier_offloadings:
            if target in earlier.accounts:
                offloading.account.inherit_from(earlier.accounts[target])
        to_the_end(end_earlier_budgets)
        driver.begin()
        entries.install()
    except BaseException:
        to_the_end(lambda: _remove(entries, driver, lazily=None))
        raise
    to_the_end(entries.replace_earlier)
    return plan


def _remove(entries: Entries, driver: FitDriver, lazily: bool | None) -> None:
    driver.offloading.remove(driver.state.followers(), lazily=lazily)
    driver.step_aside()
    to_the_end(entries.remove)


class FitPlan:
    """Describes the latest step. Print it to see what stays, what moves and what is recomputed."""

    def __init__(self, entries: Entries, driver: FitDriver) -> None:
        self._entries, self._driver, self._pass = entries, driver, CheckpointPlan(entries)

    @property
    def predicted_peak(self) -> int | None:
        """In bytes, or None before the first call of the model."""
        driver = self._driver
        peaks = [peak for peak in (self._pass.predicted_peak, driver.peak_without_grad) if peak is not None]
        return min(max(peaks) + driver.sizes.immovable + driver.sizes.movable, driver.limit) if peaks else None

    @property
    def extra_flops(self) -> int | None:
        """The FLOPs that each pass spends on recomputing, or None before the first call of the model."""
        return None if self.predicted_peak is None else self._pass.extra_flops or 0

    @property
    def moved_bytes(self) -> int | None:
        """What has left the device or come back to it in the latest step. None before there has been one."""
        return self._driver.state.moved_bytes

    def remove(self) -> None:
        """Give back a plain model, with its gradients and its optimizer's state."""
        _remove(self._entries, self._driver, lazily=False)

    def __repr__(self) -> str:
        driver, state = self._driver, self._driver.state
        budget = "the smallest budget" if driver.total is None else f"a budget of {format_size(driver.total)}"
        peak, moved = self.predicted_peak, self.moved_bytes
        summary = "made at the first step" if peak is None else f"peak {format_size(peak)}"
        summary += "" if moved is None else f", {format_size(moved)} moved in a step"
        lines = [f"Plan for {budget} on {driver.offloading.device}: {summary}."]
        lines += filter(None, [driver.forecast()])
        for kind, tensors in state.by_kind().items():
            total, resident = bytes_of(tensors.values()), resident_bytes(list(tensors.values()))
            lines.append(f"{kind}: {format_size(resident)} resident, {format_size(total - resident)} moved out.")
        return "\n".join(
            lines + ([] if driver.latest is None else ["Activations:", *repr(self._pass).splitlines()[1:]])
        )
