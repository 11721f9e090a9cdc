"""The memory that the backward pass will take, found before it runs.

Each different kind of autograd node is called once, on zeros, and measured. Calling a node fires no hook and
accumulates nothing. The rest is bookkeeping, as the engine does it. Nodes that may have side effects, such as those
of custom Functions, are not called: they get a guess, until a real pass has been measured.
"""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_memkit import _nested
from torch_memkit._compat import autograd
from torch_memkit._lifetimes import Lifetimes, Step
from torch_memkit._native import _C
from torch_memkit.step._nodes import BackwardNode, Walk
from torch_memkit.step._recording import Recording

# Times the size of the tensors involved. `(output**2).mean()` takes four.
_GUESS = 4


class Backward(NamedTuple):
    """For the loss, then for each node in the order in which they run. Bytes leave out the saved tensors."""

    steps: list[tuple[int, list[int]]]  # Without the loss: sequence numbers and slots.
    waiting: list[int]
    running: list[int]
    guesses: list[int]
    leaves: list[list[tuple[int, int]]]  # The gradients that it completes: a parameter's index or -1, and bytes.
    measuring_peak: int  # The most bytes that calling any one of them took.
    largest_sum: int  # The most bytes that adding two gradients of one tensor takes.


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    nbytes: int  # Of the whole storage.
    is_view: bool = False

    @staticmethod
    def dense(shape: tuple[int, ...], dtype: torch.dtype) -> "_Layout":
        stride = tuple(math.prod(shape[index + 1 :]) for index in range(len(shape)))
        return _Layout(shape, stride, 0, dtype, math.prod(shape) * dtype.itemsize)

    def fills_storage(self) -> bool:
        return math.prod(self.shape) * self.dtype.itemsize == self.nbytes


class _Gradient(NamedTuple):
    storage: int
    layout: _Layout


class _Result(NamedTuple):
    """Storages are numbered with the inputs first, and then those that are new."""

    outputs: list[_Gradient | None]
    workspace: int
    guess: int = 0


def measure_backward(
    recording: Recording, outputs: Sequence[torch.Tensor], parameters: Mapping[int, int], device: torch.device
) -> Backward:
    """`parameters` has the index of each parameter by its id."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False), autograd.without_dispatch_modes():
        return _Measurement(recording, Walk(recording, outputs), device).run(parameters)


def searches_for_algorithms(device: torch.device) -> bool:
    """Whether a thread's first convolution of each shape tries several, with far more memory than it takes later."""
    return device.type == "cuda" and torch.backends.cudnn.enabled and torch.backends.cudnn.benchmark


class _Measurement:
    def __init__(self, recording: Recording, walk: Walk, device: torch.device) -> None:
        self._recording, self._walk, self._device = recording, walk, device
        self._sizes: list[int] = []
        self._slots: dict[Any, dict[int, _Gradient]] = collections.defaultdict(dict)
        self._owners: collections.Counter[int] = collections.Counter()
        self._steps: list[Step] = []
        self._known: dict[object, _Result] = {}
        self._most = self._largest_sum = 0
        self._take_pieces = {step.node for step in walk.order if step.takes_pieces}

    def run(self, parameters: Mapping[int, int]) -> Backward:
        seeds = [self._new(self._layout_for(*edge)) for edge in self._walk.seeds]
        starts, guesses = [0], [(_GUESS - 1) * sum(seed.layout.nbytes for seed in seeds if seed.layout.shape)]
        leaves: list[list[tuple[int, int]]] = [[]]
        self._steps += [Step(()), Step(tuple(seed.storage for seed in seeds))]
        self._deliver(self._walk.seeds, seeds)
        for step in self._walk.order:
            starts.append(len(self._steps))
            self._steps.append(Step(tuple(g.storage for g in self._slots[step.node].values())))
            guesses.append(self._call(step) if step.node is not None else _GUESS * step.saved_bytes)
            leaves.append([(parameters.get(id(leaf.variable), -1), self._accumulate(leaf)) for leaf in step.leaves])
        upstream = {gradient.storage for slots in self._slots.values() for gradient in slots.values()}
        profile = Lifetimes(self._sizes, self._steps, upstream).profile()
        running = [max(profile[start:end]) for start, end in itertools.pairwise([*starts, len(profile)])]
        steps = [(step.number, step.slots) for step in self._walk.order]
        # Logits that are held whole are there until their head's node has run.
        ops, position_of = self._recording.ops, self._recording.position_of
        heads = {position: op.pieces_held for position, op in enumerate(ops) if op.pieces_held}
        positions = [len(ops), *(position_of(number) for number, _ in steps)]
        held = [sum(nbytes for head, nbytes in heads.items() if head <= position) for position in positions]
        waiting = [profile[start] + nbytes for start, nbytes in zip(starts, held, strict=True)]
        # A node reads the state that its operator read.
        state = [0, *(ops[position].state_bytes for position in positions[1:])]
        running = [sum(parts) for parts in zip(running, held, state, strict=True)]
        return Backward(steps, waiting, running, guesses, leaves, self._most, self._largest_sum)

    def _layout_for(self, node: Any, index: int) -> _Layout:
        layout = _Layout.dense(*autograd.gradient_shape(node, index))
        return layout._replace(nbytes=0) if node in self._take_pieces else layout

    def _new(self, layout: _Layout) -> _Gradient:
        self._sizes.append(layout.nbytes)
        return _Gradient(len(self._sizes) - 1, layout)

    def _call(self, step: BackwardNode) -> int:
        slots = self._slots.pop(step.node)
        self._owners.subtract(gradient.storage for gradient in slots.values())
        storages = list(dict.fromkeys(gradient.storage for gradient in slots.values()))
        inputs = tuple(
            _Gradient(storages.index(slots[index].storage), slots[index].layout) if index in slots else None
            for index in range(autograd.gradient_count(step.node))
        )
        wanted = tuple(None if node is None else autograd.gradient_shape(node, index) for node, index in step.edges)
        key = (step.kind, inputs, wanted)
        if step.pieces_workspace:
            given = [
                None if edge[0] is None else _Gradient(len(inputs) + i, self._layout_for(*edge))
                for i, edge in enumerate(step.edges)
            ]
            # A product lays out the gradient of `weight.t()` as that is laid out, so accumulating it needs no copy.
            for index, (node, _) in enumerate(step.edges):
                if (gradient := given[index]) and node.name() == "TBackward0" and len(gradient.layout.shape) == 2:
                    given[index] = gradient._replace(
                        layout=gradient.layout._replace(stride=(1, gradient.layout.shape[0]))
                    )
            self._known[key] = _Result(given, step.pieces_workspace + self._recording.product_workspace)
        elif step.kind is None or key not in self._known:
            self._known[key] = self._measure(step, inputs, wanted) or self._guess(step, inputs, wanted)
        result = self._known[key]
        number = dict(enumerate(storages))
        outputs: list[_Gradient | None] = []
        for output in result.outputs:
            if output is not None and output.storage not in number:
                number[output.storage] = self._new(output.layout).storage
            outputs.append(output and _Gradient(number[output.storage], output.layout))
        self._steps.append(Step(tuple(number.values()), result.workspace))
        self._deliver(step.edges, outputs)
        return result.guess

    def _deliver(self, edges: Sequence[tuple[Any, int]], gradients: Sequence[_Gradient | None]) -> None:
        arriving = [(edge, gradient) for edge, gradient in zip(edges, gradients, strict=True) if gradient is not None]
        self._owners.update(gradient.storage for _, gradient in arriving)
        for (node, index), gradient in arriving:
            old = self._slots[node].get(index)
            total = gradient if old is None else old
            if old is not None and node not in self._take_pieces:
                if old.layout.is_view or self._owners[old.storage] > 1 or not old.layout.fills_storage():
                    dense = _Layout.dense(old.layout.shape, old.layout.dtype)
                    total = self._new(dense._replace(stride=old.layout.stride) if old.layout.fills_storage() else dense)
                added = {old.storage, gradient.storage, total.storage}
                self._largest_sum = max(self._largest_sum, sum(self._sizes[storage] for storage in added))
                self._owners.update([total.storage])
                self._owners.subtract([old.storage, gradient.storage])
                self._steps.append(Step((old.storage, total.storage, *(each.storage for _, each in arriving))))
            self._slots[node][index] = total

    def _accumulate(self, leaf: Any) -> int:
        gradient = self._slots.pop(leaf, {}).get(0)
        if gradient is None:
            return 0
        weight, layout = leaf.variable, gradient.layout
        nbytes = math.prod(layout.shape) * layout.dtype.itemsize
        strides = zip(
            layout.shape, layout.stride, weight.stride() if _nested.is_plain(weight) else layout.stride, strict=False
        )
        copied = self._owners[gradient.storage] > 1 or any(size > 1 and a != b for size, a, b in strides)
        self._owners.subtract([gradient.storage])
        self._steps.append(Step((gradient.storage,), nbytes * copied))
        # The owner of a weight that it has freed, such as FSDP, frees the gradient too.
        return 0 if _nested.is_plain(weight) and _C.storage_bytes(weight) == 0 else nbytes

    def _guess(self, step: BackwardNode, inputs: Sequence[_Gradient | None], wanted: Sequence[Any]) -> _Result:
        outputs = [
            shape and _Gradient(len(inputs) + index, _Layout.dense(*shape)) for index, shape in enumerate(wanted)
        ]
        sizes = [sum(gradient.layout.nbytes for gradient in side if gradient) for side in (inputs, outputs)]
        return _Result(outputs, 0, _GUESS * max(*sizes, step.saved_bytes) + step.hidden_bytes)

    def _measure(self, step: BackwardNode, inputs: Sequence[_Gradient | None], wanted: Sequence[Any]) -> _Result | None:
        if step.kind is None:
            return None
        native, sizes = self._recording.native, {g.storage: g.layout.nbytes for g in inputs if g}
        if self._device.type != "cpu":
            rough = self._guess(step, inputs, wanted)
            native.make_room(rough.guess + step.saved_bytes + sum(sizes.values()))
        zeros = functools.partial(torch.zeros, dtype=torch.uint8, device=self._device)
        blanks = [zeros(nbytes) for nbytes in sizes.values()]
        storages = [blank.untyped_storage() for blank in blanks]
        tensors = [
            g
            and zeros(0)
            .view(g.layout.dtype)
            .set_(storages[g.storage], g.layout.offset, g.layout.shape, g.layout.stride)
            for g in inputs
        ]
        with contextlib.ExitStack() as stack:
            stack.callback(native.stand_in_for, [], None)
            stand_ins = native.stand_in_for(step.slots, max(blanks, key=len, default=None))
            try:
                if "Convolution" in step.node.name() and searches_for_algorithms(self._device):
                    step.node(*tensors)
                native.take_peak()
                before = native.current()
                results = step.node(*tensors)
            except RuntimeError:  # Zeros are not valid for every derivative.
                return None
            results = [_as_wanted(r, shape) for r, shape in zip(_listed(results), wanted, strict=True)]
            peak = native.take_peak() - before
        self._most = max(self._most, sum(sizes.values()) + stand_ins + peak)
        outputs: list[_Gradient | None] = []
        for result in results:
            if result is None:
                outputs.append(None)
                continue
            if not _nested.is_plain(result):
                return None
            if not any(storage is result.untyped_storage() for storage in storages):
                storages.append(result.untyped_storage())
                peak -= storages[-1].nbytes()
            number = next(index for index, storage in enumerate(storages) if storage is result.untyped_storage())
            passed_on = next((g for g, tensor in zip(inputs, tensors, strict=True) if tensor is result), None)
            geometry = tuple(result.shape), result.stride(), int(result.storage_offset()), result.dtype
            outputs.append(
                passed_on or _Gradient(number, _Layout(*geometry, storages[number].nbytes(), autograd.is_view(result)))
            )
        return _Result(outputs, max(peak, 0))


def _listed(results: Any) -> Sequence[torch.Tensor | None]:
    return results if isinstance(results, tuple) else [results]


def _as_wanted(
    gradient: torch.Tensor | None, wanted: tuple[tuple[int, ...], torch.dtype] | None
) -> torch.Tensor | None:
    """The engine undoes broadcasting and type promotion."""
    if gradient is None or wanted is None:
        return None
    return gradient if (gradient.shape, gradient.dtype) == wanted else gradient.sum_to_size(wanted[0]).to(wanted[1])
