"""Setting a dry run up, and taking it down again."""

import contextlib
import functools
import os
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from torch_memkit import _cards, _device, _supported
from torch_memkit._cards import Card
from torch_memkit._compat import cuda_api, kernels
from torch_memkit._compat.patches import replaced
from torch_memkit._native import _C
from torch_memkit.dry_run import _composites, _files, _saving
from torch_memkit.dry_run._kernels import READ_NOTE, Kernels
from torch_memkit.dry_run._notes import Notes
from torch_memkit.dry_run._rollback import Rollback
from torch_memkit.dry_run._values import MADE_UP, has
from torch_memkit.dry_run._workspaces import Workspaces

_NO_LIMIT = 1 << 62
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_HUB_KERNELS = "USE_HUB_KERNELS"

_only_one = threading.Lock()
_this_thread = threading.local()


class DryRun:
    def __init__(self, card: Card) -> None:
        self.card = card
        # What is on a real GPU already would be on the modelled one too.
        taken = _cards.CONTEXT_BYTES + (torch.cuda.memory_reserved(0) if torch.cuda.is_initialized() else 0)
        self.capacity = max(card.total - taken, 0) if card.is_limited else None
        self.notes = Notes()


def current() -> DryRun | None:
    """The one that this thread is in."""
    return getattr(_this_thread, "run", None)


@contextlib.contextmanager
def running(gpu: str | None) -> Iterator[DryRun]:
    """Inside another on the same thread, this is that one."""
    if (outer := current()) is not None:
        if gpu is not None and _cards.named(gpu) != outer.card:
            raise ValueError(f"this dry run is inside one on {outer.card.name}, and cannot model {gpu!r}.")
        yield outer
        return
    run = DryRun(_cards.choose(gpu))
    _supported.require("dry_run")
    if not _only_one.acquire(blocking=False):
        raise RuntimeError("another thread is in a dry run, and a process can have only one at a time.")
    with contextlib.ExitStack() as stack:
        stack.callback(_only_one.release)
        _set_up(run, stack)
        _this_thread.run = run
        stack.callback(delattr, _this_thread, "run")
        yield run


def _set_up(run: DryRun, stack: contextlib.ExitStack) -> None:
    card, notes, has_gpu = run.card, run.notes, torch.cuda.is_available()
    _device.accelerator()  # It remembers its first answer, which must be the true one.
    kernels.start_autograd()

    def uses_card() -> bool:
        return not has_gpu or _C.is_dry_thread()

    tell = functools.partial(notes.add, "Compiled code ran as it was written, and may take less once it is compiled")
    stack.enter_context(kernels.without_compiling(tell, _C.is_dry_thread))
    stack.enter_context(_files.diverted())
    stack.callback(_files.note_changes, notes)
    stack.enter_context(_saving.with_holes(notes))
    rollback, workspaces = Rollback(), Workspaces(card, notes)
    stack.callback(rollback.restore_values)
    if not has_gpu:
        stack.callback(_forget_answers_about_cuda)
        stack.enter_context(cuda_api.absent_driver())
        _forget_answers_about_cuda()
    stack.enter_context(cuda_api.modelled_card(card.name, card.capability, card.total, uses_card))
    stack.enter_context(kernels.composites_on_cuda(_composites.for_card(card, notes), uses_card))
    stack.enter_context(_noting_lists(notes))
    # On this thread, which is the one that is intercepted.
    stack.enter_context(torch.autograd.set_multithreading_enabled(False))
    capacity = _NO_LIMIT if run.capacity is None else run.capacity
    _C.begin_dry_run(Kernels(workspaces, rollback, notes).run, capacity, has_gpu)
    stack.callback(_C.end_dry_run)
    stack.callback(workspaces.release)
    stack.callback(rollback.restore_objects)
    stack.callback(_note_allocator_settings, notes)
    stack.enter_context(_without_hub_kernels(notes))


def _noting_lists(notes: Notes) -> contextlib.AbstractContextManager[None]:
    """`tolist` reads a tensor with no operator."""
    original = torch.Tensor.tolist

    def tolist(tensor: torch.Tensor) -> Any:
        if has(tensor, MADE_UP) and not tensor.is_floating_point():
            notes.add(READ_NOTE)
        return original(tensor)

    return replaced(torch.Tensor, "tolist", tolist, _C.is_dry_thread)


def _note_allocator_settings(notes: Notes) -> None:
    for name in _ALLOCATOR_SETTINGS:
        if os.environ.get(name) and _C.card_usage().most_reserved:
            notes.add("The allocator was modelled with its default settings, and not with", name)


@contextlib.contextmanager
def _without_hub_kernels(notes: Notes) -> Iterator[None]:
    """Hugging Face's libraries download kernels of their own once they see a GPU. None can run on a placeholder."""
    if _HUB_KERNELS in os.environ:
        yield
        return
    os.environ[_HUB_KERNELS] = "NO"
    try:
        yield
    finally:
        os.environ.pop(_HUB_KERNELS, None)
        if {"kernels", "transformers"} <= sys.modules.keys() and _C.card_usage().most_reserved:
            notes.add("Torch's own kernels stood in for any from the Hugging Face Hub", f"{_HUB_KERNELS}=NO")


def _forget_answers_about_cuda() -> None:
    """Libraries cache functions such as `is_cuda_available`, whose answer changes as a dry run begins and ends."""
    for cached in _C.live_objects((type(functools.cache(print)),)):
        if re.fullmatch(r"_?(is|has)_.*(cuda|gpu).*", getattr(cached, "__name__", "")):
            cached.cache_clear()
