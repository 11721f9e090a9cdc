"""Real processes on gloo."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torch_memkit as memkit
from tests.support import assert_same, assert_same_module, both_ways, run_python


def network():
    # No number of rows divides evenly, and the last layer has fewer than there are ranks.
    return nn.Sequential(
        nn.Embedding(1001, 37, padding_idx=500), nn.Linear(37, 101), nn.LayerNorm(101), nn.Linear(101, 1)
    )


def sharded(mesh):
    model = network()
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model


def train_step(model):
    loss = model(torch.arange(8) + dist.get_rank()).square().sum()
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return loss


def check_rank(rank, ranks, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    torch.manual_seed(0)
    whole = network()
    for dtype in (None, torch.float64):
        lazy, eager = both_ways(lambda: sharded(mesh))
        assert all(memkit.is_lazy(weight) for weight in lazy.parameters() if weight.to_local().numel())
        memkit.materialize(lazy, dtype=dtype)
        assert not memkit.is_lazy(lazy)
        for ours, theirs in zip(lazy.parameters(), whole.parameters(), strict=True):
            rows = -(-len(theirs) // ranks)
            assert ours.to_local().untyped_storage().nbytes() <= rows * theirs[0].numel() * ours.itemsize
            assert_same(ours.full_tensor(), theirs.to(dtype))
        assert_same(train_step(lazy), train_step(eager.to(dtype)))
        for ours, theirs in zip(lazy.parameters(), eager.parameters(), strict=True):
            assert_same(ours.full_tensor(), theirs.full_tensor())

    for init_sync in (True, False):
        models = both_ways(network, seed=rank if init_sync else 0)
        lazy, eager = (nn.parallel.DistributedDataParallel(model, init_sync=init_sync) for model in models)
        assert_same(train_step(lazy), train_step(eager))
        assert_same_module(lazy, eager)
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_one_seed_gives_eagers_weights_on_any_number_of_ranks(ranks, tmp_path):
    run_python(f"""
        from tests.lazy.test_ranks import check_rank

        arguments = ({ranks}, {str(tmp_path / "store")!r})
        torch.multiprocessing.start_processes(check_rank, arguments, {ranks}, start_method="fork")
    """)
