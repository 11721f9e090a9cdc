"""How `fit` scales: with the number of layers, with the tensors of an optimizer's state, and over many steps."""

import contextlib
import gc
import io
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import torch_memkit as memkit
from benchmarks.measure import MiB, print_table, seconds

DEPTHS = (30, 100, 300, 1000)
SPILL_BUDGET = 20 * MiB


def cpu_seconds(work: Callable[[], object]) -> float:
    gc.collect()
    start = time.process_time()
    work()
    return time.process_time() - start


def call_and_first_pass(layers: int, is_least: bool) -> tuple[float, float]:
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(layers)))
    budget = "min" if is_least else 2 * sum(weight.nbytes for weight in model.parameters())
    call = cpu_seconds(lambda: memkit.fit(model, budget))
    return call, cpu_seconds(lambda: model(torch.ones(8, 64)).sum().backward())


def depth() -> None:
    rows = []
    for label, is_least in (("Twice the weights", False), ('`"min"`', True)):
        call_and_first_pass(8, is_least)
        samples = [{layers: call_and_first_pass(layers, is_least) for layers in DEPTHS} for _ in range(3)]
        for index, what in enumerate(("`fit()`", "First pass")):
            times = [statistics.median(sample[layers][index] for sample in samples) for layers in DEPTHS]
            ratios = [f"{large / small:.1f}×" for small, large in zip(times, times[2:], strict=False)]
            rows.append([label, what, *(f"{each:.3f}" for each in times), *ratios])
    header = ["Budget", "Work", *(f"{layers} layers" for layers in DEPTHS), "300 over 30", "1000 over 100"]
    print_table("CPU seconds by depth", header, rows)


def loading_times(width: int, layers: int) -> dict[str, float]:
    def build() -> nn.Module:
        return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))

    def read_and_copy() -> object:
        state = torch.load(io.BytesIO(saved))["state"]
        return [tensor.clone() for entry in state.values() for tensor in entry.values()]

    def load_under(budget: int) -> float:
        """On a new model, as a job that resumes has. Otherwise the time would include freeing the last round's."""
        memkit.fit(model := build(), budget)
        optimizer = torch.optim.Adam(model.parameters())
        gc.collect()
        return seconds(lambda: optimizer.load_state_dict(torch.load(io.BytesIO(saved))))

    plain = build()
    optimizer = torch.optim.Adam(plain.parameters())
    plain(torch.ones(width)).sum().backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    saved = file.getvalue()
    rounds = [
        {"copy": seconds(read_and_copy), "roomy": load_under(4 * len(saved)), "tight": load_under(len(saved) // 4)}
        for _ in range(8)
    ]
    return {name: statistics.median(each[name] for each in rounds[1:]) for name in rounds[0]}


def resuming() -> None:
    rows = []
    for width, layers in ((64, 400), (1024, 40)):
        times = loading_times(width, layers)
        ratios = (f"{times[name] / times['copy']:.2f}×" for name in ("roomy", "tight"))
        rows.append([f"{layers} layers of {width}", f"{times['copy']:.3f}", *ratios])
    header = ["Adam's state for", "Reading and copying, s", "Loading, if it fits", "Loading, if a quarter fits"]
    print_table("Loading an optimizer's state", header, rows)


class _LanguageModel(nn.Sequential):
    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(super().forward(tokens).flatten(0, 1), tokens.flatten())


def bytes_on_disk(folder: str) -> int:
    total = 0
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            total += link.stat().st_blocks * 512 if os.readlink(link).startswith(folder) else 0
    return total


def spill_over_steps(steps: int, folder: str) -> list[tuple[int, int]]:
    """After each step, the bytes on disk, and those of the weights and the optimizer's state."""
    torch.manual_seed(0)
    layers = [nn.Linear(*sizes) for sizes in ((64, 512), *[(512, 512)] * 4, (512, 64))]
    model = _LanguageModel(nn.Embedding(16_000, 64), *layers, nn.Linear(64, 16_000, bias=False))
    live = 3 * sum(weight.nbytes for weight in model.parameters())
    memkit.fit(model, SPILL_BUDGET, spill_dir=folder)
    optimizer, readings = torch.optim.AdamW(model.parameters()), []
    for epoch in range(steps // 20):
        lengths = [128, *torch.randint(64, 128, (19,)).tolist()]
        batches = [torch.randint(16_000, (4, length)) for length in lengths]
        for tokens in torch.utils.data.DataLoader(batches, batch_size=None, num_workers=2):
            model(tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
            readings.append((bytes_on_disk(folder), live))
        layer = model[2 + epoch % 4]  # Weights that stop changing would each keep a part of the file from their time.
        layer.requires_grad_(not layer.weight.requires_grad)
    return readings


def spilling() -> None:
    with tempfile.TemporaryDirectory() as folder:
        readings = spill_over_steps(1000, folder)
    live = readings[0][1]
    most = (max(on_disk for on_disk, _ in part) for part in (readings[:100], readings[-100:], readings))
    header = ["Live", "Bound", "Most in the first 100 steps", "In the last 100", "In all"]
    row = [f"{nbytes / MiB:.0f}" for nbytes in (live, 1.5 * live + 64 * MiB, *most)]
    print_table("The spill file over 1,000 steps, MiB", header, [row])


if __name__ == "__main__":
    depth()
    resuming()
    spilling()
