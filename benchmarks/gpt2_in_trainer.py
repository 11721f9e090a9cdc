"""Fine-tune all of GPT-2 in the transformers Trainer, with plain PyTorch or within a budget, for `fit.py`.

Each way runs in a process of its own, so that neither warms anything up for the other.
"""

import contextlib
import hashlib
import itertools
import multiprocessing
import re
import statistics
import tempfile
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics  # The Python language reference: real text that every machine has.
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.utils.data import default_collate

import torch_memkit as memkit

MODEL = "openai-community/gpt2"
BATCH = 4
PLAIN, THEIRS, OURS = "plain torch", "gradient checkpointing", "memkit.fit"


@dataclass
class Run:
    """Memory is in MiB, above what the process had before it built the model. On a GPU it is reserved memory."""

    losses: list[float] = field(default_factory=list)
    step_ends: list[float] = field(default_factory=list)
    peaks: list[float] = field(default_factory=list)  # Of each step.
    private_peak: float = 0  # Without the pages of files, which the kernel can drop.
    private_peak_saving: float = 0
    digest: str = ""  # Of the weights and the optimizer's state.
    moved_bytes: int = 0
    plan: str = ""

    @property
    def step_seconds(self) -> float:
        """After the first, which plans."""
        times = [b - a for a, b in itertools.pairwise(self.step_ends)]
        return statistics.median(times[1:] or times)


def kernel_mib(name: str) -> float:
    return int(re.findall(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


class Watcher(transformers.TrainerCallback):
    def __init__(self, run: Run) -> None:
        self.run, self.private_peak = run, 0.0
        self._start, self._private_start = kernel_mib("VmRSS"), kernel_mib("RssAnon")
        self._take_peak()
        threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self) -> None:
        """The kernel keeps no peak of private memory."""
        while True:
            self.private_peak = max(self.private_peak, kernel_mib("RssAnon") - self._private_start)
            time.sleep(0.02)

    def _take_peak(self) -> float:
        if torch.cuda.is_available():
            peak = torch.cuda.max_memory_reserved() / 2**20
            torch.cuda.reset_peak_memory_stats()
            return peak
        peak = kernel_mib("VmHWM") - self._start
        Path("/proc/self/clear_refs").write_text("5")
        return peak

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.run.step_ends.append(time.perf_counter())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.run.step_ends.append(time.perf_counter())
        self.run.peaks.append(self._take_peak())


def collate(samples: list[dict[str, torch.Tensor]]) -> Any:
    return memkit.pin(memkit.collate(samples))


def train(way: str, budget: str, steps: int, length: int, saves: bool = False) -> Run:
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "torch-memkit found no accelerator")  # The same code serves both.
    transformers.set_seed(0)
    # Attention's fused GPU kernels add up gradients in no fixed order, so two plain runs would differ too.
    config = transformers.GPT2Config.from_pretrained(MODEL, attn_implementation="eager", use_cache=False)
    checkpoint = hf_hub_download(MODEL, "model.safetensors")
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(" ".join(" ".join(topics.values()).split())).input_ids
    data = [{"input_ids": row, "labels": row} for row in torch.tensor(ids[: steps * BATCH * length]).view(-1, length)]
    model_class, trainer_class = transformers.GPT2LMHeadModel, transformers.Trainer  # Their imports are not counted.
    run, plan = Run(), None
    watcher = Watcher(run)

    with memkit.lazy_alloc() if way == OURS else contextlib.nullcontext():
        model = model_class(config)
    if way == OURS:
        memkit.lazy_load(model, checkpoint)
        plan = memkit.fit(model, budget, device="cuda" if torch.cuda.is_available() else "cpu")
    else:
        model.transformer.load_state_dict(load_file(checkpoint), strict=False)
    if way == THEIRS:
        warnings.simplefilter("ignore", FutureWarning)  # Its new name is missing from earlier versions.
        model.gradient_checkpointing_enable()

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            max_steps=steps,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=False,
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        trainer = trainer_class(
            model, arguments, collate if way == OURS else default_collate, data, callbacks=[watcher]
        )
        trainer.train()
        run.losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        run.private_peak, watcher.private_peak = watcher.private_peak, 0
        if plan is not None:
            run.plan, run.moved_bytes = str(plan), plan.moved_bytes or 0
        if saves:
            trainer.save_model(folder)
            torch.save(trainer.optimizer.state_dict(), Path(folder, "optimizer.pt"))
            run.private_peak_saving = watcher.private_peak
    digest = hashlib.sha256()
    for weight in model.parameters():
        for tensor in (weight, *trainer.optimizer.state[weight].values()):
            digest.update(tensor.detach().to("cpu", copy=True).numpy())
    run.digest = digest.hexdigest()
    return run


def in_a_new_process(*arguments: Any) -> Run:
    with memkit.lazy_alloc():  # Compiles the extension if this is its first use, outside the timing.
        pass
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(train, *arguments).result()
