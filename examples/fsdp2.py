"""Each rank draws only its own shard, and the weights are those of one eager process for any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/fsdp2.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torch_memkit as memkit


def main() -> None:
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    torch.manual_seed(0)  # The same seed on every rank.
    with memkit.lazy_alloc():
        model = nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, dropout=0, batch_first=True) for _ in range(4)))
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
    memkit.materialize(model)

    own = sum(weight.to_local().nbytes for weight in model.parameters())
    print(f"rank {dist.get_rank()} holds {own / 2**20:.1f} MiB of the weights")
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3):
        loss = model(torch.randn(2, 16, 256).to(device))[..., 0].square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
