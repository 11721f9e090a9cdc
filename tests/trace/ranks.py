"""One rank of `test_collectives_run_under_torchrun`: records a job, and replays it."""

import json
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import torch_memkit as memkit
from tests.trace.traces import Tensor, Watch, document, record, write
from torch_memkit import cli

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)))


def job():
    for _ in range(2):
        model(torch.randn(4, 8)).sum().backward()
    own, pair = torch.ones(4), [torch.ones(4), torch.ones(4)]
    dist.all_gather(pair, own)
    dist.all_gather_into_tensor(torch.empty(8), own)
    dist.reduce_scatter_tensor(own, torch.ones(8))
    dist.all_to_all_single(pair[0], own)
    dist.reduce(own, 1)
    dist.gather(own, pair if rank == 0 else None, 0)
    dist.scatter(own, pair if rank == 0 else None, 0)
    for work in [dist.irecv(pair[0], 1 - rank), dist.isend(own, 1 - rank)]:
        work.wait()
    dist.barrier()


path = record(folder / f"job-{rank}.json", job)
recorded = Counter(node["name"] for node in json.loads(path.read_text())["nodes"] if node["name"].startswith("c10d::"))
with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batch:
    report = memkit.replay(folder / "job-{rank}.json", lazy=True, recycle=True, iterations=2)
# One by one, NCCL would wait for ever in each rank's receive.
assert [[message.op for message in call.args[0]] for call in batch.call_args_list] == [[dist.irecv, dist.isend]] * 2
assert report.skip_reasons == {}
assert {name: count for name, count in report.operator_calls.items() if name in recorded} == recorded + recorded
assert (report.operator_calls["aten::linear"], report.operator_calls["aten::batch_norm"]) == (4, 4)
dist.destroy_process_group()


def summing(count):
    tensor = Tensor(1, count)
    calls = ("fill_.Scalar", [tensor, rank + 1], [tensor]), ("c10d::allreduce_", [[tensor]], []), ("neg", [tensor], [])
    return write(folder, *calls, name=f"sum-{rank}.json")


# From here on, each replay starts and ends a group of its own.
with Watch("neg") as watch:
    memkit.replay(summing(2))
assert watch.calls[0][-1].tolist() == [-3, -3]
with pytest.raises(ValueError, match=r"not from one job: rank 0 has .*\[8\] bytes at node 3; rank 1 has .*\[12\]"):
    memkit.replay(summing(2 + rank))

# As NCCL records it: each rank is in a group of its own.
trace = json.loads(summing(2).read_text())
groups = json.dumps([{"pg_name": "alone", "ranks": [rank]}])
first, second = document(("a", [groups], []), ("b", [["alone", "undefined"]], []))["nodes"]
trace["nodes"].append(first | {"id": 8, "name": "## process_group:init ##", "attrs": []})
trace["nodes"].append(second | {"id": 9, "name": "record_param_comms", "ctrl_deps": 3, "attrs": []})
(folder / f"alone-{rank}.json").write_text(json.dumps(trace))
with Watch("neg") as watch:
    assert memkit.replay(folder / "alone-{rank}.json").replayed == 3
assert watch.calls[0][0].tolist() == [rank + 1] * 2

assert cli.main(["replay", str(folder / "job-{rank}.json"), "--json"]) == 0
assert not dist.is_initialized()
