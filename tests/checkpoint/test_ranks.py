"""Real processes on gloo."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torch_memkit as memkit
from benchmarks.measure import profiled_peak
from tests.checkpoint.support import batch, blocks
from tests.support import assert_same, run_python


def replicated(model):
    return nn.parallel.DistributedDataParallel(model)


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model


def train(wrap, budget=None, with_example=False):
    torch.manual_seed(0)
    model = wrap(blocks(lambda: nn.Sequential(nn.BatchNorm1d(256), nn.Dropout(0.1))))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    # The ranks' batches differ in size, so that their plans do too.
    x = batch(2048 - 512 * dist.get_rank(), seed=dist.get_rank())
    plan = budget and memkit.auto_checkpoint(model, budget, x if with_example else None)
    peaks = []
    for _ in range(3):
        peaks.append(profiled_peak(lambda: model(x).square().mean().backward()))
        optimizer.step()
        optimizer.zero_grad()
    state = [t.to_local() if hasattr(t, "to_local") else t for t in model.state_dict().values()]
    del peaks[1]  # DDP then replaces its buckets, and the profiler sees the new ones come but not the old ones go.
    return max(peaks), [*state, torch.get_rng_state()], plan


def check_rank(rank, wrap, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    plain_peak, expected, _ = train(wrap)
    for with_example in (False, True):
        peak, actual, plan = train(wrap, plain_peak // 2, with_example)
        assert peak <= plain_peak // 2 and plan.extra_flops > 0
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs)
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("wrap", ["replicated", "sharded"])
def test_two_ranks_fit_and_equal_plain_training(wrap, tmp_path):
    run_python(f"""
        from tests.checkpoint.test_ranks import check_rank, {wrap}

        arguments = ({wrap}, {str(tmp_path / "store")!r})
        torch.multiprocessing.start_processes(check_rank, arguments, 2, start_method="fork")
    """)
