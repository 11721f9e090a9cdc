"""Budgets for weights and for activations on one model: python -m tests.cuda_emulator -m benchmarks.together"""

import re
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers

import torch_memkit as memkit
from benchmarks.measure import MiB, print_table
from tests.cuda_emulator import controls

NAME, WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct", "165MiB"
Change = Callable[[Any], object]


def lora(device: str) -> Any:
    torch.manual_seed(0)
    # Torch's own kernels: on a GPU, transformers would otherwise fetch others from the Hub.
    options = {"dtype": torch.float32, "use_cache": False, "use_kernels": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, **options)
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).to(device).train()


def step(model: Any, tokens: torch.Tensor) -> list[torch.Tensor]:
    model.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    return [weight.grad for weight in model.parameters() if weight.requires_grad]


def smallest_budget(model: Any, tokens: torch.Tensor) -> int:
    try:
        model(tokens, labels=tokens)
    except ValueError as refusal:
        return int(re.findall(r"(\d+) bytes \(", str(refusal))[-1])
    raise AssertionError("a budget of one byte was accepted.")


def rows(device: str) -> list[tuple[object, ...]]:
    tokens = torch.randint(1000, (1, 256), generator=torch.Generator().manual_seed(0)).to(device)
    expected, found = step(lora(device), tokens), []

    def weights(model: Any) -> None:
        memkit.offload_weights(model, WEIGHTS)

    def activations(model: Any, budget: int = 1) -> None:
        memkit.auto_checkpoint(model, budget, offload=True)

    ways: dict[str, list[Change]] = {
        "resident": [activations],
        "offloaded first": [weights, activations],
        "offloaded second": [activations, weights],
    }
    for name, changes in ways.items():
        model = lora(device)
        for change in changes:
            change(model)
        activations(model, budget := smallest_budget(model, tokens))
        step(model, tokens)
        counts = device == "cuda" and controls.ACTIVE
        before = counts and controls.count("thread_syncs")
        gradients = step(model, tokens)
        syncs = controls.count("thread_syncs") - before if counts else ""
        equal = all(map(torch.equal, gradients, expected))
        found.append((device, name, f"{budget / MiB:.1f}", syncs, "yes" if equal else "NO"))
    return found


if __name__ == "__main__":
    header = ("Device", "Weights", "Smallest budget, MiB", "Host syncs a step", "Bit-equal")
    print_table("SmolLM2-135M with LoRA, on 256 tokens", header, [*rows("cpu"), *rows("cuda")])
