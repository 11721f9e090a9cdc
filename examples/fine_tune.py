"""Fine-tune all of GPT-2 in the transformers Trainer. The script has no budget: `examples/demo.py` gives it one."""

import argparse
import hashlib
import json
import resource
import tempfile
import warnings
from pydoc_data.topics import topics  # The Python language reference: real text that every machine has.

import torch
import transformers
from huggingface_hub import hf_hub_download

import torch_memkit as memkit

MODEL, BATCH = "openai-community/gpt2", 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=4, choices=range(1, 101), metavar="1..100")
parser.add_argument("--length", type=int, default=256, choices=range(16, 257), metavar="16..256")
options = parser.parse_args()
transformers.logging.set_verbosity_error()
warnings.filterwarnings("ignore", "torch-memkit found no accelerator")  # The same code serves both.
transformers.set_seed(0)

model_class, trainer_class = transformers.GPT2LMHeadModel, transformers.Trainer
imports = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
text = transformers.AutoTokenizer.from_pretrained(MODEL)(" ".join(" ".join(topics.values()).split())).input_ids
rows = torch.tensor(text[: options.steps * BATCH * options.length]).view(-1, options.length)
# Attention's fused GPU kernels add up gradients in no fixed order, so two plain runs would differ too.
config = transformers.GPT2Config.from_pretrained(MODEL, attn_implementation="eager", use_cache=False)
with memkit.lazy_alloc():  # No storage yet, and no random numbers drawn.
    model = model_class(config)
memkit.lazy_load(model, hf_hub_download(MODEL, "model.safetensors"))

with tempfile.TemporaryDirectory() as folder:
    trainer = trainer_class(
        model,
        transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            max_steps=options.steps,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=False,
            dataloader_pin_memory=False,
        ),
        data_collator=lambda samples: memkit.pin(memkit.collate(samples)),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    )
    seconds = trainer.train().metrics["train_runtime"]

digest = hashlib.sha256()
for weight in model.parameters():
    for tensor in (weight, *trainer.optimizer.state[weight].values()):
        digest.update(tensor.detach().cpu().numpy())
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - imports) << 10
memory = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else growth
print(json.dumps({"seconds": seconds, "memory": memory, "losses": losses, "state": digest.hexdigest()}))
