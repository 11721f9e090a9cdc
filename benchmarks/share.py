"""A shared sequence beside a plain list, read by four workers: python -m benchmarks.share"""

import json
import statistics
import sys
import time
from typing import Any

import psutil
from torch.utils.data import DataLoader

import torch_memkit as memkit
from benchmarks.measure import MiB, in_fresh_process, print_table

ITEMS, WORKERS, BATCH, EPOCHS = 1_000_000, 4, 256, 3


def record(index: int) -> dict[str, Any]:
    box = [float(index % 640), float(index % 480), index / 7, index / 9]
    return {"path": f"/data/train/{index % 1000:04}/{index:012}.jpg", "label": index % 1000, "box": box}


def measure(way: str, start_method: str) -> dict[str, float]:
    began = time.perf_counter()
    items = (memkit.share if way == "share" else list)(map(record, range(ITEMS)))
    making = time.perf_counter() - began
    options = {"num_workers": WORKERS, "multiprocessing_context": start_method, "persistent_workers": True}
    loader, epochs = DataLoader(items, BATCH, shuffle=True, **options), []
    for _ in range(EPOCHS):
        began = time.perf_counter()
        assert sum(len(batch["label"]) for batch in loader) == ITEMS
        epochs.append(time.perf_counter() - began)
    own = sum(child.memory_full_info().uss for child in psutil.Process().children(recursive=True))
    return {"making": making, "own": own / MiB, "epoch": statistics.median(epochs)}


def main() -> None:
    rows = []
    for start_method in ("fork", "spawn"):
        plain, ours = (in_fresh_process("benchmarks.share", way, start_method) for way in ("list", "share"))
        for name, each in (("list", plain), ("memkit.share", ours)):
            memory = f"{each['own']:.0f}", f"{each['own'] / plain['own']:.2f}×"
            epoch = f"{each['epoch']:.2f}", f"{each['epoch'] / plain['epoch']:.2f}×"
            rows.append([start_method, name, *memory, *epoch, f"{each['making']:.1f}"])
    header = ["Workers start by", "Items in", "Workers' own MiB", "Over list", "Epoch s", "Over list", "Making s"]
    print_table("A million dicts of a path, a label and a box", header, rows)


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:]))) if sys.argv[1:] else main()
