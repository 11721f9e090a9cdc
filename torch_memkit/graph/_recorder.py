"""Watching the operators that one node calls, to learn what it reads, writes and allocates."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_memkit._compat import graphs as compat
from torch_memkit._lifetimes import Lifetimes, Step
from torch_memkit.graph._operators import draws, traits, written_values
from torch_memkit.graph._values import tensors_in

# They return their input for some sizes or dtypes, and call no copy for the others.
_SOMETIMES_VIEWS = {"conj_physical", "sum_to_size"}


@dataclass(slots=True)
class Footprint:
    """What one node does. The sets hold storages."""

    reads: set[int] = field(default_factory=set)
    writes: set[int] = field(default_factory=set)
    results: set[int] = field(default_factory=set)
    saved: set[int] = field(default_factory=set)  # For backward.
    sources: set[int] = field(default_factory=set)  # Those that its backward sends a gradient to.
    workspace: int = 0
    is_differentiable: bool = False
    has_effect: bool = False
    is_check: bool = False
    is_fixed: bool = False


class Storages:
    """Numbers the fake storages, and groups those that may be the same memory when the graph runs."""

    def __init__(self) -> None:
        self.objects: list[torch.UntypedStorage] = []  # Held, so that no id is used twice.
        self.on_cpu: list[bool] = []
        self._numbers: dict[int, int] = {}
        self._parents: list[int] = []

    def number(self, tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        number = self._numbers.setdefault(id(storage), len(self.objects))
        if number == len(self.objects):
            self.objects.append(storage)
            self.on_cpu.append(tensor.is_cpu)
            self._parents.append(number)
        return number

    def of(self, value: Any) -> set[int]:
        return {self.number(tensor) for tensor in tensors_in(value)}

    def size(self, number: int) -> int:
        return compat.upper_bound(self.objects[number].nbytes()) or 0

    def group(self, number: int) -> int:
        while (parent := self._parents[number]) != number:
            self._parents[number] = number = self._parents[parent]
        return number

    def link(self, numbers: Iterable[int]) -> None:
        groups = {self.group(number) for number in numbers}
        first = min(groups, default=0)
        for group in groups:
            self._parents[group] = first


class Recorder:
    def __init__(self) -> None:
        self.storages = Storages()
        self.ran_foreign = False
        self._watcher = compat.OperatorWatcher(self._watch)
        self._footprint = Footprint()
        self._calls: list[set[int]] = []
        self._tracked: set[int] = set()
        self._copy_is_certain = False

    def run(self, footprint: Footprint, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._footprint, self._calls, self._tracked, self.ran_foreign = footprint, [], set(), False
        name = getattr(function, "__name__", "").partition(".")[0]
        self._copy_is_certain = name in ("clone", "_to_copy")
        first_new = len(self.storages.objects)
        with self._watcher:
            result = function(*args, **kwargs)
        footprint.results = self.storages.of(result)
        for storages in (footprint.reads, footprint.writes, self._tracked):
            storages.difference_update([storage for storage in storages if storage >= first_new])
        if name in _SOMETIMES_VIEWS:
            self.storages.link(footprint.reads | footprint.results)
        if self._tracked and torch.is_grad_enabled():
            footprint.is_differentiable = bool(footprint.writes) or any(t.requires_grad for t in tensors_in(result))
        if footprint.is_differentiable:
            # Under autocast, the operators may have seen only a cached cast of the argument.
            arguments = {self.storages.number(t) for t in tensors_in((args, kwargs)) if t.requires_grad}
            footprint.sources = self._tracked | arguments
        footprint.workspace = self._workspace(first_new, footprint.results | footprint.saved)
        return result

    def save(self, tensor: torch.Tensor) -> None:
        """The hook for a tensor that autograd saves."""
        self._footprint.saved.add(self.storages.number(tensor))

    def declare(self, footprint: Footprint, operator: compat.OpOverload, args: Any, kwargs: Any) -> None:
        """Record an operator that is not run."""
        self._footprint = footprint
        self._note(operator, args, kwargs, self._read(args, kwargs))

    def _watch(self, operator: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator is torch.ops.prim.device.default:
            return operator(*args, **kwargs)
        facts = traits(operator)
        self.ran_foreign |= facts.foreign
        inputs = self._read(args, kwargs)  # Before it runs: `set_` gives its argument another storage.
        is_wait = facts.collective and operator.__name__.startswith("wait_tensor.")
        # The real wait returns its argument, and the fake one a new tensor.
        result = args[0] if is_wait else operator(*args, **kwargs)
        self._note(operator, args, kwargs, inputs | self.storages.of(result))
        return result

    def _read(self, args: Any, kwargs: Any) -> set[int]:
        inputs = set()
        for tensor in tensors_in((args, kwargs)):
            inputs.add(storage := self.storages.number(tensor))
            if tensor.requires_grad:
                self._tracked.add(storage)
        self._footprint.reads |= inputs
        return inputs

    def _note(self, operator: compat.OpOverload, args: Any, kwargs: Any, touched: set[int]) -> None:
        facts, footprint = traits(operator), self._footprint
        self._calls.append(touched)
        arguments = dict(zip(facts.names, args, strict=False)) | kwargs
        for value in written_values(facts, arguments):
            footprint.writes |= self.storages.of(value)
        if facts.collective:
            # It goes on using its input and its output until the wait, so nothing that touches them may pass either.
            footprint.writes |= touched
        if facts.may_alias or (facts.copies and not self._copy_is_certain):
            self.storages.link(touched)
        footprint.has_effect |= facts.foreign or facts.prints or draws(facts, arguments)
        footprint.is_check |= facts.checks

    def _workspace(self, first_new: int, kept: set[int]) -> int:
        """The most that the node's temporaries add to what it keeps."""
        new = range(first_new, len(self.storages.objects))
        if kept.issuperset(new):
            return 0
        sizes = [self.storages.size(storage) for storage in new]
        steps = [Step(tuple(storage - first_new for storage in call if storage in new)) for call in self._calls]
        outputs = {storage - first_new for storage in kept if storage in new}
        return max(Lifetimes(sizes, steps, outputs).peak() - sum(sizes[output] for output in outputs), 0)
