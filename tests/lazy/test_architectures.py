import pytest

import torch_memkit as memkit
from tests.lazy.architectures import ARCHITECTURES
from tests.support import assert_same_module, both_ways


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_weights_stay_lazy_and_equal_eager(name):
    ARCHITECTURES[name]()  # The first call imports modules, and some draw random numbers as they load.
    lazy, eager = both_ways(ARCHITECTURES[name])
    sizes = [(weight.numel(), memkit.is_lazy(weight)) for weight in lazy.parameters()]
    assert sum(size for size, is_lazy in sizes if is_lazy) >= 0.9 * sum(size for size, _ in sizes)
    assert_same_module(lazy, eager)
