"""Real checkpoints, against from_pretrained."""

import copy

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import torch_memkit as memkit
from tests.support import assert_same, assert_same_module
from tests.weights.models import lazily, smallest_budget

pytestmark = pytest.mark.slow

TOKENS = torch.tensor([[464, 3139, 286, 4881, 318]])
CASES = [
    ("openai-community/gpt2", "AutoModelForCausalLM", TOKENS, set()),
    ("google-bert/bert-base-uncased", "AutoModelForPreTraining", TOKENS, set()),
    ("google-bert/bert-base-uncased", "AutoModel", TOKENS, {"cls"}),
    (
        "microsoft/resnet-50",
        "AutoModelForImageClassification",
        torch.linspace(-1, 1, 3 * 64 * 64).view(1, 3, 64, 64),
        set(),
    ),
]


@pytest.mark.parametrize(("name", "kind", "inputs", "left_over"), CASES, ids=["gpt2", "bert", "bert_base", "resnet"])
def test_a_hub_checkpoint_binds_and_runs_offloaded(name, kind, inputs, left_over):
    folder, auto = (
        snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]),
        getattr(transformers, kind),
    )
    # A copy, because from_pretrained maps the file, and weights at unaligned addresses change the last bits.
    resident = copy.deepcopy(auto.from_pretrained(folder))
    model = lazily(lambda: auto.from_config(resident.config)).eval()
    missing, unexpected = memkit.lazy_load(model, folder, strict=not left_over)
    assert not missing and {key.split(".")[0] for key in unexpected} == left_over
    memkit.offload_weights(model, 2 * smallest_budget(model))
    with torch.no_grad():
        for _ in range(2):
            assert_same(model(inputs)[0], resident(inputs)[0])
    if model.can_generate():
        assert_same(*(net.generate(inputs, max_new_tokens=4, do_sample=False) for net in (model, resident)))
    assert all(map(memkit.is_lazy, model.parameters()))
    assert_same_module(model, resident)
