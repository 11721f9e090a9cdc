"""The pool and stream GC beside torch's own: python -m tests.cuda_emulator -m benchmarks.pinned

Bytes and counts are the same on the emulator as on a GPU. Its times are those of host code only.
"""

import collections
import contextlib
import json
import os
import random
import statistics
import sys
import timeit
from collections.abc import Callable, Iterable
from typing import Any

import torch

import torch_memkit as memkit
from benchmarks.measure import MiB, in_fresh_process, interleaved_medians, print_table
from tests.cuda.support import stalled
from tests.cuda_emulator import controls

SETTINGS = {"torch": "", "torch, no rounding": "pinned_max_round_threshold_mb:1", "memkit": ""}
SEEDS = 20


def layer_bytes(layers: int) -> list[int]:
    """Qwen2-7B's weights in bfloat16: attention, MLP and norms."""
    width, shared_heads, mlp = 3584, 512, 18944
    rows = [width, shared_heads, shared_heads, width, mlp, mlp, mlp, 1, 1]
    return [2 * width * count for count in rows * layers]


def varying_bytes(seed: int) -> list[int]:
    generator = random.Random(seed)
    return [generator.randint(MiB, 64 * MiB) for _ in range(200)]


def waste(way: str, sizes: Iterable[int], kept: int | None) -> tuple[float, int]:
    """Locked bytes over the most that were live at once, and the number of driver allocations."""
    empty, stats = (
        (memkit.empty, memkit.pinned.stats) if way == "memkit" else (torch.empty, torch.cuda.host_memory_stats)
    )
    live: collections.deque[torch.Tensor] = collections.deque(maxlen=kept)
    needed, calls = 0, stats()["num_host_alloc"]
    for size in sizes:
        needed = max(needed, size + sum(tensor.nbytes for tensor in live))
        live.append(empty(size, dtype=torch.uint8, pin_memory=True))
    result = stats()["allocated_bytes.current"] / needed, stats()["num_host_alloc"] - calls
    live.clear()
    memkit.pinned.empty_cache()
    torch._C._host_emptyCache()
    return result


def child(way: str) -> list[str]:
    layers, _ = waste(way, layer_bytes(8), None)
    ratios, calls = zip(*(waste(way, varying_bytes(seed), 8) for seed in range(SEEDS)), strict=True)
    return [
        way,
        f"{layers:.2f}×",
        f"{statistics.mean(ratios):.2f}×",
        f"{max(ratios):.2f}×",
        f"{statistics.mean(calls):.0f}",
    ]


def locked_memory() -> None:
    rows = [
        in_fresh_process("benchmarks.pinned", way, environment={**os.environ, "PYTORCH_ALLOC_CONF": setting})
        for way, setting in SETTINGS.items()
        if not setting or torch.__version__ >= "2.13"  # Earlier versions always round.
    ]
    header = ("Allocator", "7B layer shapes", "Varying sizes, mean", "Worst seed", "Driver allocations")
    print_table("Locked over needed", header, rows)


def time_calls(title: str, calls: dict[str, Callable[[], object]], installed: str = "") -> None:
    def batch(name: str) -> None:
        (memkit.pinned.install if name == installed else memkit.pinned.uninstall)()
        timeit.timeit(calls[name], number=10_000)

    times = interleaved_medians({name: lambda name=name: batch(name) for name in calls}, 31)
    memkit.pinned.uninstall()
    baseline = next(iter(times.values()))
    rows = [(name, f"{time * 1e5:.0f}", f"{time / baseline:.2f}×") for name, time in times.items()]
    print_table(title, ("Call", "Nanoseconds", "Time"), rows)


def reserved_behind_a_stall(context: Any, record: bool) -> tuple[str, object]:
    source, target = memkit.empty(4 * MiB, pin_memory=True), torch.empty(1, device="cuda")
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    before, syncs = torch.cuda.memory_reserved(), controls.ACTIVE and controls.count("host_syncs")
    with stalled(torch.cuda.Stream()) as side, context:
        for _ in range(32):
            tensor = source.to("cuda", non_blocking=True)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                target.copy_(tensor[:1])
            if record:
                tensor.record_stream(side)
        reserved = f"{(torch.cuda.memory_reserved() - before) / MiB:.0f}"
        return reserved, controls.count("host_syncs") - syncs if controls.ACTIVE else "none on the stalled stream"


def main() -> None:
    locked_memory()
    allocations = {
        "torch.empty": lambda: torch.empty(MiB, pin_memory=True),
        "torch.empty, pool installed": lambda: torch.empty(MiB, pin_memory=True),
        "memkit.empty": lambda: memkit.empty(MiB, pin_memory=True),
    }
    time_calls("A cached allocation and its release", allocations, installed="torch.empty, pool installed")
    tensor, stream = torch.empty(1, device="cuda"), torch.cuda.current_stream()
    records = {
        "Tensor.record_stream": lambda: tensor.record_stream(stream),
        "memkit.record_stream": lambda: memkit.record_stream(tensor, stream),
    }
    time_calls("Recording the tensor's own stream", records)
    rows = [
        ("Tensor.record_stream", *reserved_behind_a_stall(contextlib.nullcontext(), record=True)),
        ('stream_safe("64MiB")', *reserved_behind_a_stall(memkit.stream_safe("64MiB"), record=False)),
    ]
    print_table("32 tensors of 16 MiB behind a stalled stream", ("Protection", "Reserved MiB", "Host syncs"), rows)


if __name__ == "__main__":
    torch.cuda.init()
    if len(sys.argv) > 1:
        print(json.dumps(child(sys.argv[1])))
    else:
        main()
