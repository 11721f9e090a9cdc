"""Budgets on a real GPU, beside plain torch and transformers' checkpointing: python -m benchmarks.gpu_training"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers

import torch_memkit as memkit
from benchmarks.measure import MiB, print_table
from benchmarks.transfer import has_real_gpu, synchronized_medians

_MOST_LAYERS = 16  # A billion parameters.
# What plain torch takes for a layer, with a quarter to spare. The second table keeps a model for each of its ways.
_FINE_TUNING_PER_LAYER, _LONG_PASSES_PER_LAYER = 800 * MiB, 2700 * MiB


def llama(width: int, layers: int) -> Any:
    heads = width // 64
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2,
        vocab_size=1024,
        use_cache=False,
    )
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(config).bfloat16().train()


def peak_of(step: Callable[[], object]) -> int:
    step()  # The first makes the gradients, and the plan.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def rows(width: int, layers: int, shape: tuple[int, int], rounds: int) -> list[tuple[object, ...]]:
    base, tokens = llama(width, layers), torch.randint(1024, shape, device="cuda")
    steps: dict[str, Callable[[], object]] = {}
    peaks: dict[str, int] = {}

    def add(name: str, change: Callable[[Any], object]) -> None:
        model = copy.deepcopy(base)
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        change(model)
        steps[name] = lambda: model(tokens, labels=tokens).loss.backward()
        peaks[name] = peak_of(steps[name])

    add("plain", lambda model: None)
    add("transformers", lambda model: model.gradient_checkpointing_enable())
    budget = (3 * peaks["transformers"] + peaks["plain"]) // 4
    add("auto_checkpoint", functools.partial(memkit.auto_checkpoint, budget=budget))
    add("auto_checkpoint, offload", functools.partial(memkit.auto_checkpoint, budget=budget, offload=True))
    half = sum(weight.nbytes for weight in base.parameters()) // 2
    add("offload_weights, half resident", functools.partial(memkit.offload_weights, budget=half))
    times = synchronized_medians(steps, rounds)
    return [(n, f"{peaks[n] / MiB:.0f}", f"{t * 1e3:.0f}", f"{t / times['plain']:.2f}×") for n, t in times.items()]


def fit_rows(width: int, layers: int, shape: tuple[int, int], rounds: int) -> list[tuple[object, ...]]:
    """Whole steps, with clipping and fused AdamW. Overlap is the part of the copies' time that is hidden."""
    tokens, table, plain_time = torch.randint(1024, shape, device="cuda"), [], 0.0
    source = memkit.empty(64 * MiB, dtype=torch.uint8, pin_memory=True)
    copy_time = synchronized_medians({"copy": lambda: source.to("cuda", non_blocking=True)}, rounds)["copy"]
    budget = None
    for name in ("plain", "fit, a third of that"):
        torch.cuda.empty_cache()
        model = llama(width, layers)
        plan = budget and memkit.fit(model, budget)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def step(model: Any = model, optimizer: Any = optimizer) -> None:
            model(tokens, labels=tokens).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()

        step(), step(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
        time = synchronized_medians({name: step}, rounds)[name]
        plain_time = plain_time or time
        copying = plan and plan.moved_bytes / len(source) * copy_time
        overlap = f"{max(1 - (time - plain_time) / copying, 0):.0%}" if copying else ""
        table.append(
            (
                name,
                f"{torch.cuda.max_memory_reserved() / MiB:.0f}",
                f"{time * 1e3:.0f}",
                f"{time / plain_time:.2f}×",
                overlap,
            )
        )
        del model, optimizer, step
        budget = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) // 3
    return table


def layers_that_fit(bytes_per_layer: int) -> int:
    torch.cuda.empty_cache()
    return max(min(torch.cuda.mem_get_info()[0] // bytes_per_layer, _MOST_LAYERS), 2)


def main() -> None:
    if not has_real_gpu():
        return
    layers = layers_that_fit(_FINE_TUNING_PER_LAYER)
    title = f"Fine-tuning a Llama of {layers} layers of width 2,048 in bfloat16, on 4 × 256 tokens"
    print_table(title, ("Way", "Reserved MiB", "Milliseconds", "Time", "Overlap"), fit_rows(2048, layers, (4, 256), 3))
    layers = layers_that_fit(_LONG_PASSES_PER_LAYER)
    title = f"Forward and backward through {layers} such layers, on 8 × 2,048 tokens"
    print_table(title, ("Way", "Peak MiB", "Milliseconds", "Time"), rows(2048, layers, (8, 2048), 5))


if __name__ == "__main__":
    main()
