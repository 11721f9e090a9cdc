"""Steps whose state does not fit, beside the least that their copies and kernels allow: python -m benchmarks.link

On a GPU the jobs have their full size, and are timed. On the emulator their widths and tokens are divided, and the
times are those of its simulated clock. With --timelines FOLDER it writes each step's timeline for Perfetto.
"""

import argparse
import contextlib
import gc
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers

import torch_memkit as memkit
from benchmarks.measure import print_table
from tests.cuda_emulator import clock, controls, kernels
from torch_memkit import _cards

GiB = 1 << 30
BUDGET, PINNED = 6 * GiB, 8 * GiB
LENGTH = 2048
WARM_STEPS, STEPS = 3, 2


class Shape(NamedTuple):
    width: int
    mlp: int
    layers: int
    head_width: int
    is_tied: bool
    narrower_by: int  # On the emulator.


LLAMA_1B, LLAMA_8B = Shape(2048, 8192, 16, 64, True, 8), Shape(4096, 14336, 32, 128, False, 16)


class Job:
    def __init__(self, shape: Shape, tokens: int) -> None:
        self.shape, self.factor = shape, shape.narrower_by if controls.ACTIVE else 1
        self.card = clock.RTX_4090.for_model_narrower_by(self.factor)
        self.tokens = torch.randint(128256 // self.factor, (tokens // LENGTH, LENGTH // self.factor)).cuda()
        if controls.ACTIVE:
            kernels.WORKSPACE_BYTES, card = self.scaled(8 << 20), self.card
            rates = _cards.Rates("the simulated card", card.half_flops, card.memory, card.link, card.disk_write)
            _cards.rates_of = lambda device: rates

    def scaled(self, nbytes: int) -> int:
        return nbytes // self.factor**2

    def model(self) -> Any:
        gc.collect()
        shape, width = self.shape, self.shape.width // self.factor
        config = transformers.LlamaConfig(
            vocab_size=128256 // self.factor,
            hidden_size=width,
            intermediate_size=shape.mlp // self.factor,
            num_hidden_layers=shape.layers,
            num_attention_heads=width // shape.head_width,
            num_key_value_heads=max(width // shape.head_width // 4, 1),
            tie_word_embeddings=shape.is_tied,
            use_cache=False,
        )
        torch.manual_seed(0)
        with memkit.lazy_alloc():
            return transformers.LlamaForCausalLM(config).train()

    def timed(self, work: Callable[[], object]) -> clock.Timeline:
        torch.cuda.synchronize()
        with clock.simulated(self.card) if controls.ACTIVE else contextlib.nullcontext(clock.Timeline()) as timeline:
            start = time.perf_counter()
            work()
            torch.cuda.synchronize()
            timeline.seconds = time.perf_counter() - start
        return timeline


class Training:
    """The `Trainer`'s step, which looks at each loss on the host."""

    def __init__(self, job: Job, model: Any) -> None:
        self.job, self.model, self.losses = job, model, []
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, lr=1e-5, fused=True)

    def forward(self) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            self.loss = self.model(self.job.tokens, labels=self.job.tokens).loss

    def backward(self) -> None:
        self.loss.backward()

    def update(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.weights, 1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(self.loss.item())

    def steps(self, count: int) -> None:
        for _ in range(count):
            self.forward(), self.backward(), self.update()

    def measured(self, name: str, folder: Path | None, plain_waits: int) -> tuple[float, list[str]]:
        """A step's seconds, and what the simulated clock says of it besides."""
        self.steps(WARM_STEPS)
        timeline = self.job.timed(lambda: self.steps(STEPS))
        if not controls.ACTIVE:
            return timeline.seconds / STEPS, [""] * 5
        if folder:
            timeline.save(folder / f"{name}.json")
        busy = [f"{timeline.busy(lane) / STEPS:.2f}" for lane in clock.LANES[:4]]
        return timeline.seconds / STEPS, [*busy, f"{(timeline.host_waits('device') - 1) / STEPS - plain_waits:.0f}"]


def resident_halves(job: Job, model: Any) -> tuple[tuple[float, float], int]:
    """Under transformers' checkpointing: the seconds of the backward pass and of the rest, and the host's waits."""
    model.activation_checkpointing_enable({"use_reentrant": False})
    training = Training(job, model.cuda())
    training.steps(1)
    forward, backward, update = (job.timed(w) for w in (training.forward, training.backward, training.update))
    waits = sum(part.host_waits("device") - 1 for part in (forward, backward, update))  # Each measurement waits once.
    return (backward.seconds, update.seconds + forward.seconds), waits


def bound(job: Job, halves: tuple[float, float], weights: int, pinned: int | None) -> float:
    """In each half, the longest of its kernels, its uploads and its time on the disk.

    The weights move most often, so they are pinned first, then the gradients, which leaves the disk the least to do.
    """
    card = job.card
    filed = [0 if pinned is None else min(max((n + 1) * weights - pinned, 0), weights) for n in range(4)]
    disk = (
        filed[0] / card.disk_read + filed[1] / card.disk_write,
        sum(filed) / card.disk_read + (sum(filed) - filed[1]) / card.disk_write,
    )
    return sum(max(*times) for times in zip(halves, (weights / card.link, 4 * weights / card.link), disk, strict=True))


def fine_tuning(tokens: int, folder: Path | None) -> list[tuple[object, ...]]:
    job, rows = Job(LLAMA_1B, tokens), []
    halves, waits = resident_halves(job, job.model())
    for pinned in (None, job.scaled(PINNED)):
        model = job.model()
        memkit.pinned.empty_cache()
        # Half of the limit is for what has left the device.
        memkit.pinned.set_limit(pinned and 2 * pinned)
        plan = memkit.fit(model, job.scaled(BUDGET), device="cuda")
        name = f"1B at {tokens:,} tokens{', 8 GiB pinned' if pinned else ''}"
        seconds, details = Training(job, model).measured(name, folder, waits)
        least = bound(job, halves, sum(weight.nbytes for weight in model.parameters()), pinned)
        rows.append((name, f"{least:.2f}", f"{seconds:.2f}", f"{seconds / least:.2f}×", *details))
        print(rows[-1], plan, file=sys.stderr)
        del model, plan
    memkit.pinned.set_limit(None)
    return rows


def lora(folder: Path | None) -> list[tuple[object, ...]]:
    job = Job(LLAMA_8B, 8192)
    with tempfile.TemporaryDirectory() as checkpoint:
        job.model().bfloat16().save_pretrained(checkpoint)

        def adapted() -> Any:
            gc.collect()
            model = memkit.from_pretrained(transformers.LlamaForCausalLM, checkpoint, dtype=torch.bfloat16).train()
            return peft.get_peft_model(model, peft.LoraConfig(r=max(16 // job.factor, 1), target_modules="all-linear"))

        halves, waits = resident_halves(job, adapted())
        least = sum(halves)
        plan = memkit.fit(model := adapted(), job.scaled(BUDGET), device="cuda")
        seconds, details = Training(job, model).measured(name := "LoRA on 8B at 8,192 tokens", folder, waits)
    print(plan, file=sys.stderr)
    return [(name, f"{least:.2f}", f"{seconds:.2f}", f"{seconds / least:.2f}×", *details)]


def offloaded_checkpointing(tokens: int) -> tuple[object, ...]:
    """The peer keeps all state resident, and moves only each layer's input."""
    job = Job(LLAMA_1B, tokens)
    training = Training(job, job.model().cuda())
    training.model.activation_checkpointing_enable(offload=True)
    torch.cuda.reset_peak_memory_stats()
    seconds, details = training.measured("", None, 0)
    peak = torch.cuda.max_memory_allocated() * job.factor**2 / GiB
    return (
        f"transformers' offloaded checkpointing, {tokens:,} tokens, {peak:.0f} GiB",
        "",
        f"{seconds:.2f}",
        "",
        *details,
    )


def moved_with_nothing_resident() -> float:
    """Over the weights' bytes. The budget is a hundredth of the state."""
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(400)))
    weights = sum(weight.nbytes for weight in model.parameters())
    plan, optimizer = memkit.fit(model, weights // 25), torch.optim.AdamW(model.parameters())
    for _ in range(WARM_STEPS + 1):
        model(torch.ones(1, 256)).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step(), optimizer.zero_grad()
    return plan.moved_bytes / weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timelines", type=Path, metavar="FOLDER")
    folder = parser.parse_args().timelines
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    rows = [*fine_tuning(2048, folder), *fine_tuning(16384, folder), *lora(folder)]
    if not controls.ACTIVE:
        with contextlib.suppress(torch.OutOfMemoryError):
            rows += map(offloaded_checkpointing, (2048, 16384))
    title = "Simulated seconds on an RTX 4090" if controls.ACTIVE else "Seconds, beside the bound of an RTX 4090's link"
    header = "Step in 6 GiB", "Bound", "Step", "Ratio", "Kernels", "Uploads", "Downloads", "Disk", "More host waits"
    print_table(title, header, rows)
    print(
        f"\nWith nothing resident, a clipped AdamW step moves {moved_with_nothing_resident():.2f}× the weights' bytes."
    )


if __name__ == "__main__":
    main()
