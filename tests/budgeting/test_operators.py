"""Torch's own samples for every operator, forward and backward, with every operand evicted first.

Each operand is a part of a larger storage, which comes back for the operator or is too large for that.
"""

import contextlib
import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import torch_memkit as memkit
from tests.lazy.test_operators import described
from tests.support import MiB, run_python
from torch_memkit._native import _C

pytestmark = pytest.mark.slow

# The budget, and the bytes that each operand's storage has to spare.
SIZES = {"fetched": (16 * MiB, 4096), "lent": (MiB // 8, MiB // 7)}


def movable_copy(value, spare):
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or 0 in value.stride():
        return value
    room = torch.zeros((spare + value.untyped_storage().nbytes()) // value.itemsize, dtype=value.dtype)
    copy = room.as_strided(value.shape, value.stride()).data.copy_(value.detach())
    return copy.requires_grad_(value.requires_grad)


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def evict_all(values, counts):
    if counts is not None:
        memkit.budget(1, device="cpu").remove()
        cells = [tensor for tensor in tensors_in(values) if _C.is_offloaded(tensor) and not _C.is_exposed(tensor)]
        assert _C.resident_bytes(cells) == 0
        counts.append(len(cells))


def outcome(function, sample, way, counts=None):
    budget, spare = SIZES[way]
    torch.manual_seed(0)
    with contextlib.nullcontext() if counts is None else memkit.budget(budget, device="cpu"):
        args, kwargs = tree_map(lambda value: movable_copy(value, spare), ((sample.input, *sample.args), sample.kwargs))
        results, leaves = [], [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]
        evict_all((args, kwargs), counts)
        try:
            results.append(function(*args, **kwargs))
            outputs = [tensor for tensor in tensors_in(results) if tensor.requires_grad]
            seeds = [movable_copy(torch.ones_like(tensor), spare) for tensor in outputs]
            evict_all((args, kwargs, outputs, seeds), counts)
            results += torch.autograd.grad(outputs, leaves, seeds, allow_unused=True) if outputs else []
        except Exception as error:
            results.append((type(error), str(error)[:100]))
        evict_all((args, results), counts)
        values = tree_leaves((results, args, torch.get_rng_state()))
        return [described(value.detach() if isinstance(value, torch.Tensor) else value) for value in values]


def sweep(way, samples_of_each):
    from torch.testing._internal.common_methods_invocations import op_db

    found, counts, total = set(), [], 0
    for op, dtype in itertools.product(op_db, (torch.float32, torch.int64)):
        if "empty" in op.name or op.name.startswith("resize") or dtype not in op.supported_dtypes("cpu"):
            continue
        for function, has_gradients in ((op.op, op.supports_autograd), (op.inplace_variant, False)):
            samples = op.sample_inputs("cpu", dtype, requires_grad=has_gradients and dtype.is_floating_point)
            for sample in itertools.islice(samples, samples_of_each if function else 0):
                expected, total = outcome(function, sample, way), total + 1
                # Its kernel notices a wrong shape by an argument's C++ address, which no boxed call keeps.
                if function is torch.Tensor.addr_ and sample.broadcasts_input:
                    continue
                # A few operators, such as lstsq, do not even repeat their own results.
                if all(outcome(function, sample, way, counts) != expected for _ in range(3)) and all(
                    outcome(function, sample, way) == expected for _ in range(20)
                ):
                    found.add((op.name, dtype))
    print(f"{total} samples, {sum(counts)} evictions, and other bits in: {found or 'none'}")
    assert not found and sum(counts) > 2 * total


@pytest.mark.parametrize("way", SIZES)
def test_every_operator_gives_plain_torchs_results_and_errors(way):
    # In a process of its own, because importing torch's test suite changes global settings.
    run_python(f"""
        import warnings
        from tests.budgeting.test_operators import sweep
        warnings.simplefilter("ignore")
        sweep({way!r}, 1)
    """)
