"""Another library's kernels, which take raw addresses: LoRA on 4-bit weights, with an 8-bit optimizer."""

import tempfile

import bitsandbytes
import torch
from _job import DEVICE, llama, report, start, tokens
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

folder = tempfile.TemporaryDirectory()
torch.manual_seed(0)
llama(1024, 24, 2048).bfloat16().save_pretrained(folder.name)
start()
config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = AutoModelForCausalLM.from_pretrained(
    folder.name, quantization_config=config, device_map=DEVICE, dtype=torch.float32
)
model = get_peft_model(model, LoraConfig(r=32, target_modules="all-linear")).train()
trained = [p for p in model.parameters() if p.requires_grad]
optimizer = bitsandbytes.optim.AdamW8bit(trained)
for _ in range(2):
    x = tokens(1, 128, 2048)
    model(x, labels=x, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
report(*trained)
