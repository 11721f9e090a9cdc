"""Torch's own samples for every operator, given lazy inputs inside a block and after it."""

import contextlib
import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import torch_memkit as memkit
from tests.support import bits, run_python

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def copy_of(value):
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or 0 in value.stride():
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype).copy_(value)


def described(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    dense = value.to_dense()
    return dense.shape, dense.stride(), dense.dtype, dense.is_meta or bits(dense).tolist()


def outcome(function, sample, making=contextlib.nullcontext, calling=contextlib.nullcontext):
    torch.manual_seed(0)
    with making():
        args, kwargs = tree_map(copy_of, ((sample.input, *sample.args), sample.kwargs))
    try:
        with calling():
            result = function(*args, **kwargs)
    except Exception as error:
        result = (type(error), str(error)[:150])
    return [described(value) for value in tree_leaves((result, args, torch.get_rng_state()))]


def mismatches():
    from torch.testing._internal.common_methods_invocations import op_db

    for op, dtype in itertools.product(op_db, (torch.float32, torch.int64)):
        uninitialized = "empty" in op.name or op.name.startswith("resize")
        if uninitialized or dtype not in op.supported_dtypes("cpu"):
            continue
        samples = itertools.islice(op.sample_inputs("cpu", dtype), 4)
        for function, sample in itertools.product(filter(None, (op.op, op.inplace_variant)), samples):
            expected = outcome(function, sample)
            for calling in (contextlib.nullcontext, memkit.lazy_alloc):
                # A few operators, such as lstsq, do not even repeat their own results.
                if all(outcome(function, sample, memkit.lazy_alloc, calling) != expected for _ in range(3)) and all(
                    outcome(function, sample) == expected for _ in range(20)
                ):
                    yield op.name, dtype, calling.__name__


def test_every_operator_gives_eagers_results_and_errors():
    # In a process of its own, because importing torch's test suite changes global settings.
    run_python("from tests.lazy.test_operators import mismatches; found = set(mismatches()); assert not found, found")
