"""Real architectures, none of which can be traced, halfway between their smallest budget and their plain peak."""

import pytest
import torch
from torch import nn

from tests.checkpoint.support import backward_of, compare, fresh, smallest_budget, train
from tests.lazy.architectures import ARCHITECTURES

pytestmark = pytest.mark.slow

_draws = torch.Generator().manual_seed(0)
TOKENS = torch.randint(3, 300, (4, 48), generator=_draws)
PADDED = {"input_ids": TOKENS, "attention_mask": (torch.arange(48) < torch.tensor([[48], [40], [17], [5]])).long()}
IMAGES = torch.randn(2, 3, 224, 224, generator=_draws)
SEQUENCES = torch.randn(4, 96, 32, generator=_draws)

INPUTS = {
    **dict.fromkeys(["gpt2", "llama", "gemma2", "opt", "bloom", "bert", "modernbert", "mixtral"], PADDED),
    "t5": {**PADDED, "decoder_input_ids": TOKENS},
    "bart": PADDED,
    "mamba": {"input_ids": TOKENS[:, :12]},
    **{key: {"pixel_values": IMAGES} for key in ["vit", "swin", "convnext"]},
    "wav2vec2": {"input_values": torch.randn(2, 8000, generator=_draws), "mask_time_indices": TOKENS[:2, :24] < 50},
    **{key: {"x": IMAGES[..., :96, :96]} for key in ["resnet18", "mobilenet_v3_small", "efficientnet_b0"]},
    "Transformer": {"src": SEQUENCES, "tgt": SEQUENCES},
}


def check(build, inputs):
    def step(model, _):
        output = model(**inputs)
        output = output if isinstance(output, torch.Tensor) else output[0]
        return backward_of(output.square().mean())

    build()  # The first call imports modules, and some draw random numbers as they load.
    plain = max(each.peak for each in train(fresh(build), step))
    smallest = smallest_budget(build, step)
    assert smallest < plain
    assert any(each.extra_flops for each in compare(build, step, budget=(smallest + plain) // 2))


@pytest.mark.parametrize("name", INPUTS)
def test_it_fits_and_equals_plain_training(name):
    check(lambda: ARCHITECTURES[name]().train(), INPUTS[name])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    check(lambda: kind(32, 64, 6, dropout=0.1), {"input": SEQUENCES})
