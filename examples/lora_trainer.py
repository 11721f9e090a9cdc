"""Fine-tune distilgpt2 with LoRA in the transformers Trainer, with plain PyTorch and then in a third of its peak."""

import argparse
import contextlib
import functools
import sys
import tempfile
from collections.abc import Callable
from pydoc_data.topics import topics  # The Python language reference: real text that every machine has.
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.utils.data import default_collate
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import torch_memkit as memkit

MODEL = "distilbert/distilgpt2"
Sample = dict[str, torch.Tensor]


def samples(count: int, longest: int) -> list[Sample]:
    """Passages whose lengths run from a quarter of `longest` up to it."""
    ids = AutoTokenizer.from_pretrained(MODEL)(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids
    lengths = torch.linspace(longest, longest // 4, count).long().tolist()
    return [{"input_ids": torch.tensor(ids[i * longest : i * longest + n])} for i, n in enumerate(lengths)]


def padded(collate: Callable[[list[Sample]], Sample], batch: list[Sample]) -> Sample:
    rows = torch.nn.utils.rnn.pad_sequence([sample["input_ids"] for sample in batch], True, -100)
    return collate([{"input_ids": row.clamp(min=0), "attention_mask": row >= 0, "labels": row} for row in rows])


def build(lazily: bool) -> torch.nn.Module:
    # Attention's fused GPU kernels add up gradients in no fixed order, so two plain runs would differ too.
    config = GPT2Config.from_pretrained(MODEL, attn_implementation="eager", use_cache=False)
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = {name: tensor for name, tensor in stored.items() if not name.endswith(".attn.bias")}
    torch.manual_seed(0)
    with memkit.lazy_alloc() if lazily else contextlib.nullcontext():
        model = GPT2LMHeadModel(config)
    model.load_state_dict({**weights, "lm_head.weight": weights["transformer.wte.weight"]})
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05, fan_in_fan_out=True))


def train(data: list[Sample], budget: int | None) -> tuple[list[float], Any]:
    """The losses, and the record of the memory that training took. Without a budget, only `track` is used."""
    model = build(lazily=budget is not None)
    if budget is not None:
        memkit.auto_checkpoint(model, budget)
    collate = functools.partial(padded, default_collate if budget is None else memkit.collate)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=1,
            num_train_epochs=1,
            learning_rate=1e-3,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
        )
        trainer = Trainer(model, arguments, collate, data)
        with memkit.track() as record:
            trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], record


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, choices=range(1, 41), metavar="1..40")
    parser.add_argument("--length", type=int, default=1024, choices=range(16, 1025), metavar="16..1024")
    parser.add_argument("--share", type=float, default=1 / 3, help="of the plain peak; short passages need more")
    parser.add_argument("--page", help="where to save the timeline of the second run, such as memory.html")
    options = parser.parse_args()

    data = samples(options.steps, options.length)
    plain_losses, plain = train(data, None)
    losses, record = train(data, int(plain.peak_bytes * options.share))
    if options.page:
        record.save(options.page)
    print(f"\nplain torch\n{plain.summary()}\n\ntorch-memkit\n{record.summary()}\n")
    print(f"plain torch  losses: {plain_losses}\ntorch-memkit losses: {losses}")
    print(f"peak: {record.peak_bytes / plain.peak_bytes:.2f} of plain torch's")
    print(f"losses bit-equal: {'yes' if losses == plain_losses else 'NO'}")
    return 0 if losses == plain_losses else 1


if __name__ == "__main__":
    sys.exit(main())
