"""What runs in place of every kernel. Small tensors are computed on the CPU, and large ones are only allocated."""

import contextlib
import functools
from typing import Any

import torch

from torch_memkit._compat import kernels
from torch_memkit._native import _C
from torch_memkit.dry_run import _choices, _shapes, _values
from torch_memkit.dry_run._calls import Call, Layout, instances, mapped
from torch_memkit.dry_run._notes import Notes
from torch_memkit.dry_run._rollback import Rollback
from torch_memkit.dry_run._shapes import Outcome, Shapes
from torch_memkit.dry_run._values import BORN, CHOSEN, MADE_UP, has, has_small_storage, is_small
from torch_memkit.dry_run._workspaces import Workspaces

# These have no meta kernel, and no memory to model.
_ANSWERS: dict[str, list[Any]] = {"record_stream": [], "_assert_async": [], "_linalg_check_errors": []}
_UNINITIALIZED = ("empty", "empty_strided")
READ_NOTE = "Read an integer or a truth value that was made up, so the real run may take another path"


class Kernels:
    def __init__(self, workspaces: Workspaces, rollback: Rollback, notes: Notes) -> None:
        self._workspaces, self._rollback, self._notes = workspaces, rollback, notes
        self._shapes = Shapes()

    def run(self, name: str, overload: str, device: torch.device, arguments: list[Any]) -> list[Any]:
        call = Call(kernels.kernel(name, overload), device, arguments)
        if call.name in _ANSWERS:
            return _ANSWERS[call.name]
        if "c10d" in name.partition("::")[0]:
            raise NotImplementedError(f"a dry run models one process, and cannot model the collective {name}.")
        for tensor in call.tensors:
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
                raise NotImplementedError(f"a dry run cannot model {call.name} on sparse, nested or quantized tensors.")
        is_real = not any(has(tensor, MADE_UP) for tensor in call.tensors)
        if call.name in ("_local_scalar_dense", "equal"):
            return self._read(call, is_real)
        if _shapes.depends_on_data(call):
            if is_real and _can_compute(call):
                return self._compute(call, is_real)
            return self._with_uncertain_shape(call)
        try:
            outcome = self._shapes.infer(call)
        except Exception as error:
            # The real kernel has either the answer or the error that the real run would raise.
            if is_real and _can_compute(call) and all(map(has_small_storage, call.tensors)):
                return self._compute(call, is_real)
            if isinstance(error, NotImplementedError):
                raise NotImplementedError(f"a dry run cannot model {call.name}, for lack of a meta kernel.") from error
            raise
        for tensor, layout in zip(call.written, outcome.written, strict=False):
            if tensor.shape != layout.shape:
                kernels.resize(tensor, layout.shape, layout.stride)
        if _choices.makes_choices(call):
            results = self._allocate(call, outcome)
            _choices.spread(call, results[-1])
            return results
        if _choices.follows_from_choices(call, outcome.results):
            with contextlib.suppress(NotImplementedError):  # The CPU lacks some of CUDA's kernels.
                return self._compute(call, is_real, CHOSEN)
        is_light = all(is_small(each.shape, each.dtype) for each in instances(Layout, outcome.results))
        is_blind_check = name in _values.CHECKS and not is_real and call.tensors[0].numel() > 1
        if is_light and call.name not in _UNINITIALIZED and not is_blind_check and _can_compute(call):
            # Made-up values may be invalid, and the CPU lacks some of CUDA's kernels.
            with contextlib.suppress(*_excused(call, is_real)):
                return self._compute(call, is_real)
        return self._allocate(call, outcome)

    def _with_uncertain_shape(self, call: Call) -> list[Any]:
        masks = _shapes.masks_of(call)
        if _choices.follows_from_choices(call, []):
            self._notes.add(_choices.NOTE)
            return self._compute(call, False, CHOSEN)
        if not masks or not all(map(_choices.has_values, masks)):
            self._notes.add("A shape depends on the data, so its upper bound was taken")
            return self._allocate(call, _shapes.bound(call))
        if any(has(mask, CHOSEN) for mask in masks):
            self._notes.add(_choices.NOTE)
        return self._allocate(call, _shapes.selected(call, [int(_values.on_host(m).count_nonzero()) for m in masks]))

    def _read(self, call: Call, is_real: bool) -> list[Any]:
        dtype = call.tensors[0].dtype
        if not is_real and (call.name == "equal" or not dtype.is_floating_point):
            self._notes.add(READ_NOTE)
        if all(has_small_storage(each) or _choices.has_values(each) for each in call.tensors):
            return call.kernel(call.moved("cpu", _values.on_host))
        if call.name == "equal":
            return [call.tensors[0].is_set_to(call.tensors[1]) if call.device.type == "cpu" else False]
        return [torch.tensor(_values.stand_in(dtype, call.kernel.name), dtype=dtype).item()]

    def _compute(self, call: Call, is_real: bool, flags: int = 0) -> list[Any]:
        self._rollback.before_writing(call.written, call.get("generator"))
        results = _with_arguments(call, _run_on_host(call), new_only=True)
        if call.device.type != "cpu":
            results = mapped(torch.Tensor, functools.partial(_copied, call.device), results)
            self._workspaces.use_cublas(call)
        for tensor in instances(torch.Tensor, results):
            _C.add_flags(tensor, BORN if is_real else BORN | MADE_UP | flags)
        for tensor in [] if is_real else call.written:
            _C.add_flags(tensor, MADE_UP | flags)
        return _with_arguments(call, results)

    def _allocate(self, call: Call, outcome: Outcome) -> list[Any]:
        results = self._workspaces.allocate(call, outcome.results, functools.partial(_made_up, call))
        for tensor in call.written:
            _C.add_flags(tensor, MADE_UP)
        return _with_arguments(call, results)


def _run_on_host(call: Call) -> list[Any]:
    arguments = call.moved("cpu", _values.on_host)
    if call.name == "histc" and call.device.type == "cuda" and not call.written:  # Only CUDA's takes integers.
        return [call.kernel([arguments[0].double(), *arguments[1:]])[0].to(arguments[0].dtype)]
    return call.kernel(arguments)


def _can_compute(call: Call) -> bool:
    """Whether its inputs have values, and what it writes is small enough to be put back."""

    def is_on_gpu(tensor: torch.Tensor) -> bool:
        return tensor.is_cuda and not has(tensor, BORN)

    if not all(has_small_storage(each) and not is_on_gpu(each) for each in call.written):
        return False
    return all(is_small(each.shape, each.dtype) or not (has(each, MADE_UP) or is_on_gpu(each)) for each in call.tensors)


def _excused(call: Call, is_real: bool) -> tuple[type[Exception], ...]:
    if not is_real:
        return RuntimeError, IndexError, ValueError
    return () if call.device.type == "cpu" else (RuntimeError, ValueError)


def _with_arguments(call: Call, results: list[Any], new_only: bool = False) -> list[Any]:
    """Puts in the arguments that the call returns, or None for each."""
    pairs = zip(results, call.kernel.returned, strict=True)
    return [result if index is None else None if new_only else call.arguments[index] for result, index in pairs]


def _copied(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    copy = _C.placeholder(*Layout.of(torch.empty_like(tensor, device="meta")), device)
    _C.on_host(copy).copy_(tensor)
    return copy


def _made_up(call: Call, layout: Layout) -> torch.Tensor:
    tensor = _C.placeholder(*layout, call.device)
    if not is_small(layout.shape, layout.dtype):
        _C.add_flags(tensor, MADE_UP)
    elif call.name not in _UNINITIALIZED:
        _C.add_flags(tensor, MADE_UP)
        _values.on_host(tensor).fill_(_values.stand_in(layout.dtype, call.kernel.name))
    return tensor
