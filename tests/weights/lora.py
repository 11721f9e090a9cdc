"""LoRA on a base that does not fit, with a budget for its activations too, on any device."""

import torch
import transformers

import torch_memkit as memkit
from tests.checkpoint.support import fresh, smallest_budget
from tests.support import assert_same, assert_same_module
from torch_memkit._compat import cublas
from torch_memkit._native import _C


def llama():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_hidden_layers=6, vocab_size=256, use_cache=False)
    )


def check_lora_with_both_budgets(device, weights_first):
    import peft

    tokens = torch.randint(256, (4, 64), generator=torch.Generator().manual_seed(0)).to(device)

    def resident():
        return (
            peft.get_peft_model(llama(), peft.LoraConfig(lora_dropout=0.1, init_lora_weights=False)).to(device).train()
        )

    def offload(model):
        memkit.offload_weights(model, sum(weight.nbytes for weight in model.parameters()) // 4)
        return model

    def step(model, _=None):
        model(tokens, labels=tokens).loss.backward()

    def train(model):
        torch.manual_seed(1)
        peaks = []
        for _ in range(3):
            meter = _C.Meter(tokens.device)
            step(model)
            peaks.append(meter.take_peak())
            torch.optim.SGD(model.parameters(), 0.1, foreach=False).step()
        return peaks

    budget = smallest_budget(lambda: offload(resident()), step)
    assert budget <= 1.1 * smallest_budget(resident, step)
    plain = train(expected := fresh(resident))
    draws, model = torch.rand(3, device=device), fresh(resident)
    if weights_first:
        offload(model)
    memkit.auto_checkpoint(model, budget, tokens, {"labels": tokens})
    if not weights_first:
        offload(model)
    workspace = cublas.bytes_of_each_product(device)
    assert max(train(model)) <= budget < (plain[-1] - workspace) / 3 + workspace
    assert_same(torch.rand(3, device=device), draws)
    assert all(map(_C.is_offloaded, model.parameters()))
    assert_same_module(model, expected)
