"""Two ranks, each of which reports. Usage: torchrun --standalone --nproc-per-node 2 distributed.py ddp|fsdp"""

import sys

import torch
import torch.distributed as dist
from _job import llama, report, start
from torch.distributed.fsdp import fully_shard
from transformers import LlamaForCausalLM  # noqa: F401 (imported before memory is measured)

dist.init_process_group("gloo")
start()
model = llama(512, 16, 4096, use_cache=False)
if sharded := "fsdp" in sys.argv:
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(dist.get_rank())
for _ in range(3):
    x = torch.randint(4096, (2, 128))
    model(x, labels=x).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
report(*(p.to_local() if sharded else p for p in model.parameters()))
dist.destroy_process_group()
