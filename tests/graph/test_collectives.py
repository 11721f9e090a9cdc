import pytest
import torch
import torch.distributed as dist

from tests.graph.operators import ops
from tests.graph.support import check, names, trace, waste


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD.group_name
    dist.destroy_process_group()


def test_collectives_keep_their_order_and_their_input_is_left_alone_until_the_wait(group):
    collectives = torch.ops._c10d_functional

    def program(x, y):
        sent = x + 1
        first = collectives.all_gather_into_tensor.default(sent, 1, group)
        kept = collectives.all_reduce.default(x.repeat(1000), "sum", group)
        first = collectives.wait_tensor.default(first)
        sent.add_(waste(y.repeat(16)).sum())
        second = collectives.all_reduce.default(waste(y.repeat(4)), "sum", group)
        return first, sent, collectives.wait_tensor.default(kept), collectives.wait_tensor.default(second)

    module = trace(program)
    scheduled = check(module, torch.randn(8), torch.randn(8))
    watched = [[n for n in names(version) if n.startswith(("all_", "wait", "add_"))] for version in (module, scheduled)]
    assert [name for name in watched[0] if name != "add_"] == [name for name in watched[1] if name != "add_"]
    assert watched[1].index("wait_tensor_default") < watched[1].index("add_")


def test_a_tensor_reduced_in_place_is_not_read_before_the_wait(group):
    collectives = torch.ops._c10d_functional

    def program(x):
        small, large = x + 1, x.repeat(4000)
        collectives.all_reduce_.default(small, "sum", group)
        ops.log(large, "sent")
        kept = collectives.all_reduce.default(x.repeat(1000), "sum", group)
        collectives.wait_tensor.default(small)
        return torch.cat([small, large]).amax(), collectives.wait_tensor.default(kept)

    order = names(check(trace(program), torch.randn(8), improves=False))
    assert order.index("wait_tensor_default") < order.index("cat")
