"""Real processes on gloo. The ranks have different budgets, so they evict differently."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torch_memkit as memkit
from tests.integrations.support import BUDGET, WEIGHT, WIDTH, check, network, train
from tests.support import run_python


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model


def replicated(model, **options):
    return DistributedDataParallel(model, bucket_cap_mb=0.25, init_sync=False, find_unused_parameters=True, **options)


PROGRAMS = {
    "ddp": lambda hold: replicated(hold(network())),
    "ddp with views": lambda hold: replicated(hold(network()), gradient_as_bucket_view=True),
    "fsdp first": lambda hold: hold(sharded(network())),
    "fsdp second": lambda hold: sharded(hold(network())),
}


def check_rank(rank, tool, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for name, build in PROGRAMS.items():

        def program(hold, build=build):
            model = build(hold)
            torch.manual_seed(rank)
            return train(model)

        print(name, flush=True)
        check(tool, program, budget=(3 + rank) * BUDGET // 2)
    if tool == "budget":
        check_asynchronous_collectives(rank)
    dist.destroy_process_group()


def check_asynchronous_collectives(rank):
    """Rank 1 joins late, so rank 0 needs room while its collective is under way."""
    signals = dist.new_group()
    with memkit.budget(BUDGET) as handle:
        tensors = [torch.full((WIDTH, WIDTH), float(index + rank)) for index in range(2 * BUDGET // WEIGHT)]
        for tensor in tensors:
            if rank == 1:
                dist.barrier(signals)
            work = dist.all_reduce(tensor, async_op=True)
            assert sum(torch.ones(WIDTH, WIDTH).mean() + other.numel() for other in tensors) > 0
            _ = [torch.ones(WIDTH, WIDTH) for _ in tensors]
            if rank == 0:
                dist.barrier(signals)
            work.wait()
        assert [tensor.mean().item() for tensor in tensors] == [2 * index + 1 for index in range(len(tensors))]
    assert handle.peak_bytes <= BUDGET and "Could not move" not in repr(handle), handle


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["budget", "fit"])
def test_buckets_and_shards_move_and_equal_plain_training(tool, tmp_path):
    run_python(f"""
        from tests.integrations.test_ranks import check_rank

        arguments = ({tool!r}, {str(tmp_path / "store")!r})
        torch.multiprocessing.start_processes(check_rank, arguments, 2, start_method="fork")
    """)
