"""Reading a slice draws only that slice, and it has the bits that it has in the whole."""

import random

import pytest
import torch

import torch_memkit as memkit
from tests.support import assert_same, both_ways, run_python

RECIPES = {
    "normal": lambda n, dtype: torch.randn(n, dtype=dtype),
    "uniform": lambda n, dtype: torch.empty(n, dtype=dtype).uniform_(-3, 5),
    "scaled": lambda n, dtype: (torch.randn(n, dtype=dtype) * 0.02).div_(3).add_(0.1),
    "cast": lambda n, dtype: torch.randn(n).to(dtype),
    "not_sliceable": lambda n, dtype: torch.rand(n, dtype=dtype).pow(1.3).add_(torch.randn(n), alpha=0.3),
    "nan": lambda n, dtype: (torch.zeros(n) / 0).to(dtype),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", RECIPES)
def test_any_slice_equals_eagers(name, dtype):
    count = 700_005
    lazy, eager = both_ways(lambda: RECIPES[name](count, dtype))
    choose = random.Random(0).randrange
    bounds = [(0, 1), (count - 1, count), (count - 22, count - 3), (15, 17)]
    for start, stop in bounds + [(first := choose(count // 2), first + choose(1, count // 2)) for _ in range(4)]:
        assert_same(lazy[start:stop].clone(), eager[start:stop].clone())
    assert memkit.is_lazy(lazy)
    assert_same(lazy, eager)


@pytest.mark.parametrize("threads", [1, 5])
def test_large_values_computed_in_tiles_and_threads_equal_eager(threads):
    def make():
        weight = (torch.randn(3001, 3001) * 0.5).double()
        weight[7].zero_()
        weight[2900].copy_(weight[3])
        weight[3].neg_()
        return weight

    lazy, eager = both_ways(make)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_same(memkit.materialize(lazy), eager)
    finally:
        torch.set_num_threads(before)


def test_a_slice_of_a_tensor_larger_than_memory_can_be_read():
    torch.manual_seed(0)
    with memkit.lazy_alloc():
        table = torch.randn(10**6, 2**18)
    assert 0.99 < table[765_432].std() < 1.01
    torch.manual_seed(0)
    assert_same(table[:2].clone(), torch.randn(2, 2**18))


@pytest.mark.real_memory
def test_a_cast_never_holds_its_source_whole():
    run_python("""
        from benchmarks.measure import PeakMemory

        with memkit.lazy_alloc():
            weight = torch.randn(64 << 20)
        with PeakMemory() as peak:
            memkit.materialize(weight, dtype=torch.bfloat16)
        assert peak.bytes < 1.5 * weight.nbytes, peak.bytes
    """)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fill", ["normal_", "uniform_"])
def test_vector_draws_equal_torchs_over_most_possible_inputs(fill, dtype):
    """A float is made from 24 random bits, so this many draws meet most of them."""
    count = 1 << (26 if dtype == torch.float32 else 22)
    assert_same(*both_ways(lambda: getattr(torch.empty(count, dtype=dtype), fill)(-0.011, 0.023)))
