"""A model whose state is larger than the machine's memory, trained on the CPU in 1 GiB: python -m benchmarks.disk

It needs 45 GiB of disk in the temporary folder. With --ballast it runs again while nearly all of the machine's memory
is taken, which can stall other programs.
"""

import argparse
import json
import mmap
import os
import tempfile
from typing import Any

import psutil
import torch

import torch_memkit as memkit
from benchmarks.jobs._job import llama
from benchmarks.measure import MiB, PeakMemory, in_fresh_process, print_table, seconds

WIDTH, LAYERS, VOCABULARY, TOKENS = 2048, 36, 4096, 512
# What is left for the job and the system when the page cache has none to spare.
LEFT_FREE = 3 << 30
_BLOCK, _BLOCKS = 64 * MiB, 48


def disk_rates() -> tuple[float, float]:
    """Bytes a second for reading and for writing, past the page cache."""
    block = mmap.mmap(-1, _BLOCK)
    block.write(os.urandom(_BLOCK))
    with tempfile.NamedTemporaryFile() as file:
        descriptor = os.open(file.name, os.O_RDWR | os.O_DIRECT)
        places = range(0, _BLOCK * _BLOCKS, _BLOCK)
        writing = seconds(lambda: ([os.pwrite(descriptor, block, place) for place in places], os.fsync(descriptor)))
        reading = seconds(lambda: [os.preadv(descriptor, [block], place) for place in places])
        os.close(descriptor)
    return _BLOCK * _BLOCKS / reading, _BLOCK * _BLOCKS / writing


def last_step(layers: int, budget: str | None, steps: int) -> dict[str, Any]:
    """Under a budget, an update runs in the next forward pass, so the two make one half."""
    with PeakMemory() as peak:
        with memkit.lazy_alloc():
            model = llama(WIDTH, layers, VOCABULARY, use_cache=False)
        memkit.fit(model, budget) if budget else memkit.materialize(model)
        optimizer, tokens = torch.optim.AdamW(model.parameters(), fused=True), torch.randint(VOCABULARY, (1, TOKENS))
        losses = []

        def update() -> None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step(), optimizer.zero_grad()

        for _ in range(steps):
            forward = seconds(lambda: losses.append(model(tokens, labels=tokens).loss))
            halves = seconds(losses.pop().backward), forward + seconds(update)
    return {"halves": halves, "weights": sum(weight.nbytes for weight in model.parameters()), "growth": peak.bytes}


def main(with_ballast: bool) -> None:
    def measured(layers: int, budget: str = "") -> Any:
        return in_fresh_process("benchmarks.disk", "--measure", str(layers), budget)

    # The whole model cannot be resident, so its kernels are extrapolated from two that can.
    few, more = (measured(layers)["halves"] for layers in (2, 6))
    kernels = [a + (b - a) * (LAYERS - 2) / 4 for a, b in zip(few, more, strict=True)]
    reading, writing = disk_rates()
    results = {"with the page cache": measured(LAYERS, "1GiB")}
    if with_ballast:
        ballast = torch.ones(max(psutil.virtual_memory().available - LEFT_FREE, 0), dtype=torch.uint8)
        results["with the machine's memory taken"] = measured(LAYERS, "1GiB")
        del ballast
    weights = results["with the page cache"]["weights"]
    disk = weights / reading + weights / writing, 4 * weights / reading + 3 * weights / writing
    bound = sum(map(max, kernels, disk))
    rows = [
        (way, r["growth"] // MiB, f"{sum(r['halves']):.1f}", f"{sum(r['halves']) / bound:.2f}×")
        for way, r in results.items()
    ]
    print_table(f"The third step of a Llama of {weights / 4e9:.2f}B", ("Way", "Growth MiB", "Seconds", "Bound"), rows)
    print(
        f"\nThe bound is {bound:.1f} s. The kernels of its two halves take {kernels[0]:.1f} and {kernels[1]:.1f} s, "
        f"and the disk {disk[0]:.1f} and {disk[1]:.1f} s, since it reads {reading / 1e9:.2f} GB/s and writes "
        f"{writing / 1e9:.2f}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--ballast", action="store_true")
    options = parser.parse_args()
    if given := options.measure:
        print(json.dumps(last_step(int(given[0]), given[1] or None, steps=3)))
    else:
        main(options.ballast)
