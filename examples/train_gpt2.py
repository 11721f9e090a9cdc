"""Train GPT-2 for a few steps with plain PyTorch and with torch-memkit, and compare.

Each way runs in a process of its own, so that neither warms anything up for the other.
"""

import argparse
import contextlib
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pydoc_data.topics import topics  # The Python language reference: real text that every machine has.

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.utils.data import DataLoader, default_collate
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import torch_memkit as memkit

MODEL = "openai-community/gpt2"
BATCH = 8


@dataclass
class Run:
    seconds_to_load: float
    seconds_to_first_step: float
    built_mib: float
    peak_mib: float
    losses: list[float]


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def train(use_memkit: bool, config: GPT2Config, checkpoint: str, data: list[list[int]]) -> Run:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weights = {f"transformer.{name}": t for name, t in load_file(checkpoint).items() if not name.endswith(".attn.bias")}
    weights["lm_head.weight"] = weights["transformer.wte.weight"]
    torch.manual_seed(0)
    start, baseline = time.perf_counter(), peak_mib()

    with memkit.lazy_alloc() if use_memkit else contextlib.nullcontext():
        model = GPT2LMHeadModel(config)
    built_mib = peak_mib() - baseline
    model.load_state_dict(weights)
    del weights
    model.to(device)
    loaded = time.perf_counter()

    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    losses, finished = [], []
    samples = [torch.tensor(ids) for ids in data]
    for batch in DataLoader(samples, BATCH, shuffle=True, collate_fn=memkit.collate if use_memkit else default_collate):
        batch = (memkit.pin(batch) if use_memkit else batch).to(device, non_blocking=True)
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        finished.append(time.perf_counter())
    return Run(loaded - start, finished[0] - start, built_mib, peak_mib(), losses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, choices=range(1, 101), metavar="1..100")
    steps, length = parser.parse_args().steps, 16

    # Attention's fused GPU kernels add up gradients in no fixed order, so two plain runs would differ too.
    config = GPT2Config.from_pretrained(MODEL, attn_implementation="eager")
    checkpoint = hf_hub_download(MODEL, "model.safetensors")
    ids = AutoTokenizer.from_pretrained(MODEL)(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids
    data = [ids[i * length : (i + 1) * length] for i in range(steps * BATCH)]
    with memkit.lazy_alloc():  # Compiles the extension if this is its first use, outside the timing.
        pass

    runs = {}
    for name, use_memkit in (("plain torch", False), ("torch-memkit", True)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[name] = process.submit(train, use_memkit, config, checkpoint, data).result()

    print(f"\n{'':<13}{'built and loaded':>18}{'time to first step':>20}{'memory to build':>17}{'peak memory':>13}")
    for name, run in runs.items():
        times = f"{run.seconds_to_load:>16.2f} s{run.seconds_to_first_step:>18.2f} s"
        print(f"{name:<13}{times}{run.built_mib:>13.0f} MiB{run.peak_mib:>9.0f} MiB")
    for name, run in runs.items():
        print(f"{name:<13} losses: {run.losses}")
    equal = runs["plain torch"].losses == runs["torch-memkit"].losses
    print(f"losses bit-equal: {'yes' if equal else 'NO'}")
    return 0 if equal else 1


if __name__ == "__main__":
    sys.exit(main())
