"""Twenty-four training jobs whose peaks were measured on an RTX 3060, restated with random inputs and no downloads.

The figures in `gpu_peaks.csv` are from https://github.com/Stone-ResearchLife/xMem (MIT licence, Jiabo Shi), commit
d61e076, folders `plot/data/001-Anova` and `plot/data/002-Monte Carlo`. They were taken with torch 2.6.0, CUDA 12.4 and
transformers 4.51.3, over four float32 steps. `measured_bytes` is NVML's peak above its first sample, which is close to
torch's reserved peak. `xmem_bytes` is the authors' estimate.
"""

import csv
import os
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torchvision
import transformers

import torch_memkit as memkit

STEPS, PIXELS, TOKENS = 4, 86, 128
TEN_CLASSES = {"mnasnet1_0", "mobilenet_v3_small"}
# The model's type, and the settings that differ from that type's defaults.
CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("gpt2", {}),
    "distilgpt2": ("gpt2", {"n_layer": 6}),
    "opt-125m": ("opt", {}),
    "t5-small": ("t5", {"decoder_start_token_id": 0}),
}


class Row(NamedTuple):
    model: str
    family: str
    optimizer: str
    batch: int
    zero_grad: str
    has_cublas_workspace: bool  # The series that did not record `zero_grad` also turned this off.
    measured: int
    xmem: int


def rows() -> list[Row]:
    with Path(__file__).with_suffix(".csv").open() as file:
        return [
            Row(
                *(each[name] for name in ("model", "family", "optimizer")),
                int(each["batch"]),
                each["zero_grad"],
                each["zero_grad_recorded"] == "yes",
                *(int(each[name]) for name in ("measured_bytes", "xmem_bytes")),
            )
            for each in csv.DictReader(file)
        ]


def build(name: str) -> torch.nn.Module:
    if name not in CONFIGS:
        return torchvision.models.get_model(name, num_classes=10 if name in TEN_CLASSES else 1000)
    kind, settings = CONFIGS[name]
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(kind, **settings)
    return auto.from_config(config, attn_implementation="eager" if kind == "t5" else "sdpa")  # As 4.51.3 picks.


def sample(row: Row) -> dict[str, torch.Tensor]:
    """On the host. Text rows after the first are half padding."""
    if row.model not in CONFIGS:
        return {"images": torch.randn(row.batch, 3, PIXELS, PIXELS), "labels": torch.randint(10, (row.batch,))}
    ids = torch.randint(3, 32000, (row.batch, TOKENS))
    mask = torch.ones_like(ids)
    mask[1:, TOKENS // 2 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def train(row: Row) -> None:
    """As in the measured loop, one step's outputs stay alive through the next forward pass."""
    model = build(row.model).to("cuda").train()
    optimizer = getattr(torch.optim, row.optimizer)(model.parameters(), lr=1e-3)

    def zero_grad(place: str) -> None:
        if row.zero_grad == place:
            optimizer.zero_grad()

    for _ in range(STEPS):
        batch = sample(row)  # Frees the previous batch before the next is copied.
        zero_grad("before_forward")
        batch = {key: value.to("cuda") for key, value in batch.items()}
        if row.model in CONFIGS:
            outputs = model(**batch)
            loss = outputs.loss
        else:
            outputs = model(batch["images"])
            loss = torch.nn.functional.cross_entropy(outputs, batch["labels"])
        zero_grad("before_backward")
        loss.backward()
        optimizer.step()
        _best = None if row.model in CONFIGS else outputs.max(1)
        zero_grad("after_step")


def predicted(row: Row) -> int:
    # The torch that these were measured with kept its workspaces.
    environment = {"TORCH_CUBLAS_WORKSPACE_CACHE": "1"}
    environment |= {} if row.has_cublas_workspace else {"CUBLAS_WORKSPACE_CONFIG": ":0:0"}
    with mock.patch.dict(os.environ, environment), memkit.track(dry_run=True, gpu="RTX 3060") as record:
        train(row)
    return record.reserved_bytes
