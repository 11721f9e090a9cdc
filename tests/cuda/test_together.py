import itertools

import pytest
import torch

import torch_memkit as memkit
from tests.nesting import check_nesting, is_lazy, is_tracked, names


def is_pinned():
    return torch.empty(9).is_pinned()


def is_stream_safe():
    """A dropped block that another stream has used stays active until that stream has caught up."""
    torch.cuda.synchronize()
    tensor = memkit.materialize(torch.rand(12345, device="cuda"))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1_000_000)
        tensor.view(-1)
    del tensor
    stats = torch.cuda.memory_stats()
    return stats["active.all.current"] > stats["allocation.all.current"]


SIGNS = {
    memkit.lazy_alloc: is_lazy,
    memkit.pinned_alloc: is_pinned,
    memkit.stream_safe: is_stream_safe,
    memkit.track: is_tracked,
}


@pytest.mark.parametrize("order", list(itertools.permutations(SIGNS)), ids=names)
def test_the_contexts_nest_in_any_order_and_clean_up_after_an_exception(order):
    check_nesting(order, SIGNS, "cuda")
