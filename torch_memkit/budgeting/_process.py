"""The budgets that live in this process, and the one account of each device that carries them out.

Budgets stack. On each device, the latest that covers it sets the limit, and all that cover it count what happens there.
"""

import contextlib
import os
import threading
from typing import Any

import torch

from torch_memkit._changes import to_the_end
from torch_memkit._compat import cublas
from torch_memkit._compat import modules as compat
from torch_memkit._compat.integrations import Integrations
from torch_memkit._device import ExpandableSegments
from torch_memkit._native import _C
from torch_memkit.budgeting._models import Models, let_weights_join
from torch_memkit.budgeting._terms import Terms, Totals
from torch_memkit.fitting._defaults import PREFETCH, SHARE_OF_FREE, default_budget
from torch_memkit.fitting._loading import own_loaded_tensors
from torch_memkit.streams._transfer import start_engine
from torch_memkit.weights._mapped import load_without_touching_mappings
from torch_memkit.weights._saving import SavingPatches


class _Covered:
    """A device that has a budget, and that the program has begun to use."""

    def __init__(self, device: torch.device, terms: Terms) -> None:
        self.device, self.terms, self._default = device, terms, default_budget(device, 0)
        start_engine(device)
        self.account = _C.Account(
            device,
            budget=terms.limit or self._default,
            prefetch=PREFETCH,
            may_cache=False,
            owns_results=True,
            covers_process=True,
            product_workspace=cublas.bytes_of_each_product(device),
            folder=terms.folder,
        )
        self.models = Models(device, self.account)
        self._held = (
            SavingPatches.shared(),
            Integrations.shared(),
            _C.SeeingInsideSubclasses(),
            device.type == "cuda" and not self.account.is_dry() and ExpandableSegments(device),
        )
        self._moved = self._written = 0
        self.follow(terms)

    def follow(self, terms: Terms) -> None:
        """A size that the user has given is a law. Under a default one, an operator may take all that is free."""
        self.terms, self.models.folder = terms, terms.folder
        self.account.set_terms(folder=terms.folder, ceiling=terms.limit or int(self._default / SHARE_OF_FREE))
        self.account.set_limit(terms.limit or self._default, may_rise=False)
        self.account.take_peaks()

    def add_news_to(self, budgets: dict[Totals, Terms]) -> None:
        peaks, moved, written = (
            self.account.take_peaks(),
            self.account.moved_bytes(),
            self.account.bytes_written_to_disk(),
        )
        flops, stuck = self.models.take_extra_flops(), self.models.stuck()
        overflowed, tiled = self.account.take_overflowed_operators(), self.account.take_tiled_operators()
        for totals, terms in budgets.items():
            totals.limit, totals.peak = max(totals.limit, terms.limit or self._default), max(totals.peak, peaks.used)
            totals.exposed, totals.blocks = max(totals.exposed, peaks.exposed), max(totals.blocks, peaks.blocks)
            totals.moved += moved - self._moved
            totals.written += written - self._written
            totals.extra_flops += flops
            totals.stuck |= stuck
            totals.overflowed.update(overflowed)
            totals.tiled.update(tiled)
        self._moved, self._written = moved, written

    def close(self) -> None:
        self.models.close()
        self.account.close()


_budgets: dict[Totals, Terms] = {}
_covered: dict[torch.device, _Covered] = {}
# The tensors of a budget that has ended join the next one, if they are not read before.
_ended: dict[torch.device, "_C.Account"] = {}
_patches = contextlib.ExitStack()
_lock = threading.RLock()
_process = os.getpid()  # The one whose budgets these are. A forked worker has none.


def begin(terms: Terms) -> Totals:
    global _lock, _process
    if _process != os.getpid():
        _lock, _process = threading.RLock(), os.getpid()
        for inherited in list(_budgets):
            end(inherited)
    totals = Totals()
    with _lock:
        update_totals()
        try:
            if not _budgets:
                _patches.enter_context(compat.around_calls(_call_module))
                _patches.enter_context(compat.before_converting(let_weights_join))
                _patches.enter_context(compat.around_loading(_load_state_dict))
                _patches.callback(own_loaded_tensors(_account_on))
            _budgets[totals] = terms
            _follow_latest()
            if terms.device.type == "cpu":
                _account_on(terms.device)
                _follow_latest()
        except BaseException:
            end(totals)
            raise
    return totals


def end(totals: Totals) -> None:
    def finish() -> None:
        _budgets.pop(totals, None)
        _follow_latest()
        if not _budgets:
            _patches.close()

    if _process == os.getpid():
        with _lock:
            update_totals()
            to_the_end(finish)


def update_totals() -> None:
    if _process == os.getpid():
        with _lock:
            for device, covered in _covered.items():
                covered.add_news_to({totals: terms for totals, terms in _budgets.items() if terms.covers(device)})


def _latest_on(device: torch.device) -> Terms | None:
    return next((terms for terms in reversed(_budgets.values()) if terms.covers(device)), None)


def _follow_latest() -> None:
    for device, covered in list(_covered.items()):
        if (terms := _latest_on(device)) is None:
            covered.close()
            _ended[device] = _covered.pop(device).account
        elif terms is not covered.terms:
            covered.follow(terms)
    _C.cover_process([covered.account for covered in _covered.values()], _account_on if _budgets else None)


def _covered_on(device: torch.device) -> _Covered | None:
    if _process != os.getpid():
        return None
    with _lock:
        if device not in _covered and (terms := _latest_on(device)) is not None:
            covered = _covered[device] = _Covered(device, terms)
            if (earlier := _ended.pop(device, None)) is not None and not (earlier.is_dry() or covered.account.is_dry()):
                covered.account.inherit_from(earlier)
        found = _covered.get(device)
    return found if found and found.account.is_dry() == _C.is_dry_thread() else None


def _account_on(device: torch.device) -> "_C.Account | None":
    covered = _covered_on(device)
    return covered.account if covered else None


def _call_module(module: torch.nn.Module, method: compat.Call, args: compat.Args, kwargs: compat.Kwargs) -> object:
    device = Models.device_if_called_as_a_model(module)
    covered = None if device is None else _covered_on(device)
    return covered.models.call(module, method, args, kwargs) if covered else method(module, *args, **kwargs)


def _load_state_dict(module: torch.nn.Module, method: compat.Call, /, *args: Any, **kwargs: Any) -> object:
    covered = _covered_on(torch.device("cpu"))
    if covered is None or covered.account.is_dry():
        return method(*args, **kwargs)
    covered.models.take_foreign_weights(module)
    return load_without_touching_mappings(module, method, *args, **kwargs)
