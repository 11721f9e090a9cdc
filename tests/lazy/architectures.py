"""Small versions of real architectures, each as a function that builds it."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 300}
DECODER = {**TEXT, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {**DECODER, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SEQ2SEQ = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
SEQ2SEQ |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
VISION = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
SPEECH = {**VISION, "conv_dim": (32,) * 7}
T5 = {"d_model": 64, "d_ff": 96, "num_layers": 2, "num_heads": 2, "vocab_size": 300}

TRANSFORMERS = {
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 300},
    "llama": DECODER,
    "mistral": DECODER,
    "qwen3": DECODER,
    "gemma2": DECODER,
    "phi3": DECODER,
    "gpt_neox": TEXT,
    "gptj": {"n_embd": 64, "n_layer": 2, "n_head": 4, "rotary_dim": 8},
    "opt": {**TEXT, "ffn_dim": 96, "word_embed_proj_dim": 64},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4, "vocab_size": 300},
    "bert": TEXT,
    "roberta": TEXT,
    "modernbert": {**DECODER, "cls_token_id": 1, "sep_token_id": 2},
    "t5": T5,
    "bart": {**SEQ2SEQ, "vocab_size": 300},
    "marian": SEQ2SEQ,
    "mixtral": DECODER,
    "qwen2_moe": {**EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 32},
    "deepseek_v3": {
        **EXPERTS,
        "n_routed_experts": 8,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
    },
    "switch_transformers": {**T5, "num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_experts": 2},
    "mamba": {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 300},
    "mamba2": {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 300, "num_heads": 8, "head_dim": 16},
    "jamba": {**DECODER, "num_experts": 2, "use_mamba_kernels": False},
    "rwkv": {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 300},
    "vit": VISION,
    "dinov2": VISION,
    "swin": {"embed_dim": 24, "depths": [1, 1], "num_heads": [2, 2]},
    "convnext": {"hidden_sizes": [16, 32, 48, 64], "depths": [1, 1, 1, 1]},
    "clip": {"text_config": TEXT, "vision_config": VISION},
    "siglip": {"text_config": TEXT, "vision_config": VISION},
    "whisper": SEQ2SEQ,
    "wav2vec2": SPEECH,
    "hubert": SPEECH,
    "encodec": {"hidden_size": 16, "num_filters": 4, "codebook_size": 32, "codebook_dim": 16},
}

TORCHVISION = [
    "resnet18",
    "mobilenet_v3_small",
    "efficientnet_b0",
    "densenet121",
    "regnet_y_400mf",
    "shufflenet_v2_x0_5",
]


def from_transformers(name):
    import transformers

    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **TRANSFORMERS[name]))


def from_torchvision(name):
    return pytest.importorskip("torchvision").models.get_model(name)


ARCHITECTURES = {
    **{name: functools.partial(from_transformers, name) for name in TRANSFORMERS},
    **{name: functools.partial(from_torchvision, name) for name in TORCHVISION},
    "Transformer": lambda: nn.Transformer(32, 4, 2, 2, 48, batch_first=True),
    "MultiheadAttention": lambda: nn.MultiheadAttention(32, 4, add_bias_kv=True, kdim=20),
    "LSTM": lambda: nn.LSTM(20, 30, 2, bidirectional=True, proj_size=10),
    "GRUCell": lambda: nn.GRUCell(20, 30),
    "Embedding": lambda: nn.Embedding(50, 20, padding_idx=3),
    "convolutions": lambda: nn.Sequential(nn.Conv3d(3, 8, 3), nn.ConvTranspose1d(4, 4, 5), nn.PReLU()),
    "channels_last": lambda: nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last),
    "norms": lambda: nn.Sequential(nn.BatchNorm1d(9), nn.GroupNorm(3, 9), nn.RMSNorm(9), nn.Bilinear(3, 4, 5)),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Conv1d(20, 20, 3)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Conv2d(20, 20, 3)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(20, 30)),
    "orthogonal_square": lambda: parametrizations.orthogonal(nn.Linear(20, 20)),
    "legacy_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(30, 30)),
}
