"""Replay against the job that was recorded, and the public traces that MEMKIT_TRACES names."""

import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torchvision
import transformers

import torch_memkit as memkit
from benchmarks.measure import MiB, print_table, profiled_peak, seconds

STEPS, ROUNDS = 3, 3
Job = tuple[torch.nn.Module, torch.optim.Optimizer, list[torch.Tensor], Callable[[], torch.Tensor]]


def resnet() -> Job:
    model = torchvision.models.resnet18()
    images, labels = torch.randn(16, 3, 128, 128), torch.randint(1000, (16,))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    return model, optimizer, [images, labels], lambda: torch.nn.functional.cross_entropy(model(images), labels)


def gpt2() -> Job:
    config = transformers.GPT2Config(n_layer=4, n_embd=256, n_head=4, vocab_size=8192, n_positions=128, use_cache=False)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(8192, (8, 128))
    return model, torch.optim.AdamW(model.parameters()), [tokens], lambda: model(tokens, labels=tokens).loss


def compare(job: Job, path: Path) -> tuple[list[object], list[object]]:
    """A row of peaks and a row of times."""
    model, optimizer, batch, loss = job

    def train() -> None:
        for _ in range(STEPS):
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()

    train()  # So that the optimizer's state exists.
    observer = torch.profiler.ExecutionTraceObserver().register_callback(str(path))
    observer.start()
    train()
    observer.unregister_callback()

    # The replay allocates these itself, so its peak includes them. The profiler sees only what the steps add.
    state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers(), *state, *batch))
    original = held + profiled_peak(train)
    flags = [(False, False), (True, False), (False, True), (True, True)]
    peaks = [memkit.replay(path, lazy=lazy, recycle=recycle).peak_bytes for lazy, recycle in flags]

    rounds = [(seconds(train), memkit.replay(path, lazy=True, recycle=True)) for _ in range(ROUNDS)]
    plain = statistics.median(time for time, _ in rounds)
    replayed = statistics.median(report.iteration_seconds[0] for _, report in rounds)
    allocation = statistics.median(report.allocation_seconds[0] for _, report in rounds)
    report = rounds[0][1]
    return (
        [*(f"{peak / MiB:.0f}" for peak in (original, *peaks)), f"{peaks[-1] / original:.2f}×"],
        [
            report.replayed,
            sum(report.skipped.values()),
            *(f"{time:.2f}" for time in (plain, replayed, allocation)),
            f"{replayed / plain:.2f}×",
        ],
    )


def public(path: Path) -> list[object]:
    report = memkit.replay(path, lazy=True, recycle=True, device="cpu")
    aten = sum(count for name, count in report.skipped.items() if name.startswith("aten::"))
    others = [f"{count} `{name}`" for name, count in report.skipped.items() if not name.startswith("aten::")]
    figures = (f"{report.peak_bytes / MiB:.0f}", f"{report.iteration_seconds[0]:.1f}")
    return [path.name.removesuffix(".json.gz"), report.replayed, aten, ", ".join(others) or "none", *figures]


def main() -> None:
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    jobs = {"ResNet-18, SGD, 16 × 128²": resnet, "GPT-2 of 4 layers, AdamW, 8 × 128": gpt2}
    with tempfile.TemporaryDirectory() as folder:
        rows = {name: compare(make(), Path(folder) / f"{make.__name__}.json") for name, make in jobs.items()}
    print_table(
        f"Peak of {STEPS} training steps, in MiB",
        ["Job", "Original", "No flags", "`lazy`", "`recycle`", "Both", "Both / original"],
        ([name, *peaks] for name, (peaks, _) in rows.items()),
    )
    print_table(
        f"Seconds for {STEPS} training steps, with `lazy` and `recycle`",
        ["Job", "Replayed", "Skipped", "Original", "Replay", "Of that, allocation", "Replay / original"],
        ([name, *times] for name, (_, times) in rows.items()),
    )
    if "MEMKIT_TRACES" in os.environ:
        print_table(
            "Public CUDA traces on the CPU, with `lazy` and `recycle`",
            ["Trace", "Replayed", "`aten::` skipped", "Others skipped", "Peak, MiB", "Seconds"],
            [public(path) for path in sorted(Path(os.environ["MEMKIT_TRACES"]).glob("*.json.gz"))],
        )


if __name__ == "__main__":
    main()
