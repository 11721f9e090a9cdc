"""Lazy construction beside eager construction, the meta device and accelerate: python -m benchmarks.lazy [NAME...]"""

import contextlib
import json
import statistics
import sys
import tempfile
import timeit
from collections.abc import Callable
from typing import Any

import accelerate
import torch
import torch.distributed as dist
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import torch_memkit as memkit
from benchmarks.measure import MiB, PeakMemory, in_fresh_process, interleaved_medians, print_table, seconds

CONTEXTS: dict[str, Callable[[], Any]] = {
    "eager": contextlib.nullcontext,
    "meta device": lambda: torch.device("meta"),
    "init_empty_weights": accelerate.init_empty_weights,
    "lazy_alloc": memkit.lazy_alloc,
}
ROUNDS = 3


def llama(width: int, mlp: int, layers: int, heads: int, vocabulary: int, **more: Any) -> LlamaConfig:
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return LlamaConfig(**sizes, num_attention_heads=heads, **more)


LLAMAS = {
    "tiny": llama(64, 64, 1, 2, 64),
    # The shapes of Qwen2.5-0.5B, whose output layer is tied to its embedding.
    "0.5B": llama(896, 4864, 24, 14, 151936, num_key_value_heads=2, tie_word_embeddings=True),
    "70B": llama(8192, 28672, 80, 64, 128256, num_key_value_heads=8),
}


def build_llama(way: str, size: str, mesh: Any = None) -> torch.nn.Module:
    with CONTEXTS[way]():
        model = LlamaForCausalLM(LLAMAS[size])
        for part in (*model.model.layers, model) if mesh else ():
            fully_shard(part, mesh=mesh)
    return model


def usable_llama(way: str, size: str, mesh: Any = None) -> torch.nn.Module:
    """With initial values. The meta ways need a second pass for them, and its numbers are not eager's."""
    model: Any = build_llama(way, size, mesh)
    if way in ("eager", "lazy_alloc"):
        return memkit.materialize(model)
    model.to_empty(device="cpu")
    for part in (*model.modules(), *model.parameters()):
        part._is_hf_initialized = False
    model.init_weights()
    return model


def measure_here(make: Callable[..., torch.nn.Module], way: str, size: str, mesh: Any = None) -> list[float]:
    """Seconds, peak bytes and the bytes of this process's weights. A tiny model has done the imports beforehand."""
    make(way, "tiny", mesh)
    models = []
    with PeakMemory() as peak:
        elapsed = seconds(lambda: models.append(make(way, size, mesh)))
    return [elapsed, peak.bytes, sum((p.to_local() if mesh else p).nbytes for p in models[0].parameters())]


def measure_rank(rank: int, way: str, store: str, results: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=3)
    results.put(measure_here(usable_llama, way, "0.5B", init_device_mesh("cpu", (3,))))
    dist.barrier()
    dist.destroy_process_group()


def child(job: str, way: str) -> list[float]:
    if job != "fsdp":
        return measure_here(usable_llama if job == "0.5B" else build_llama, way, job)
    results = torch.multiprocessing.get_context("fork").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(measure_rank, (way, f"{folder}/store", results), 3, start_method="fork")
    return max((results.get() for _ in range(3)), key=lambda result: result[1] / result[2])


def compare(title: str, job: str, ways: list[str], rounds: int = ROUNDS) -> None:
    runs = [{way: in_fresh_process("benchmarks.lazy", "--child", job, way) for way in ways} for _ in range(rounds)]
    medians = {way: [statistics.median(run[way][i] for run in runs) for i in range(3)] for way in ways}
    baseline = medians[ways[0]][0]
    rows = [
        (way, f"{time:.2f}", f"{baseline / time:.2f}×", f"{peak / MiB:.0f}", f"{peak / weights:.2f}×")
        for way, (time, peak, weights) in medians.items()
    ]
    print_table(title, ("Way", "Seconds", "Speed", "Peak MiB", "Peak over own weights"), rows)


def gpt2() -> None:
    config = GPT2Config.from_pretrained("openai-community/gpt2")
    stored = load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    weights = {f"transformer.{name}": t.clone() for name, t in stored.items() if not name.endswith(".attn.bias")}
    weights["lm_head.weight"] = weights["transformer.wte.weight"]

    def load_and_read(way: str) -> object:
        with CONTEXTS[way]():
            model = GPT2LMHeadModel(config)
        if way == "meta device":
            model.to_empty(device="cpu").tie_weights()
        model.load_state_dict(weights)
        return model, [weight.detach().sum() for weight in model.parameters()]

    times = interleaved_medians({w: lambda w=w: load_and_read(w) for w in ("eager", "meta device", "lazy_alloc")}, 7)
    rows = [(way, f"{time:.2f}", f"{times['eager'] / time:.1f}×") for way, time in times.items()]
    print_table("GPT-2 built, loaded and fully read", ("Way", "Seconds", "Speed"), rows)


def leftovers() -> None:
    tensors = {"eager": torch.randn(16), "lazy_alloc": memkit.materialize(memkit.lazy_alloc()(torch.randn)(16))}
    calls = 20_000
    times = interleaved_medians({w: lambda t=t: timeit.timeit(t.neg, number=calls) for w, t in tensors.items()}, 51)
    rows = [(way, f"{time / calls * 1e9:.0f}", f"{time / times['eager']:.2f}×") for way, time in times.items()]
    print_table("An operator on a materialized tensor of 16 elements", ("Born", "Nanoseconds", "Time"), rows)


BENCHMARKS = {
    "gpt2": gpt2,
    "llama": lambda: compare("A 0.5B Llama built, with initial values", "0.5B", list(CONTEXTS)),
    "70b": lambda: compare("Llama-70B built", "70B", list(CONTEXTS)[1:]),
    "fsdp": lambda: compare("The 0.5B Llama on 3 FSDP2 ranks, worst rank", "fsdp", ["eager", "lazy_alloc"], 1),
    "operator": leftovers,
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(child(*sys.argv[2:])))
    else:
        for name in sys.argv[1:] or BENCHMARKS:
            BENCHMARKS[name]()
