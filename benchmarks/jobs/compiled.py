"""Training under torch.compile with Inductor: the whole model, or each layer. Usage: compiled.py [layers]"""

import sys

import torch
from _job import DEVICE, llama, report, start, tokens
from transformers import LlamaForCausalLM  # noqa: F401 (imported before memory is measured)

# The compiler is loaded before memory is measured, too.
torch.compile(lambda x: (x @ x).sin())(torch.ones(8, 8, device=DEVICE, requires_grad=True)).sum().backward()
torch.use_deterministic_algorithms(True)  # Or the embedding's gradient is summed by atomics, and two plain runs differ.
start()
run = model = llama(512, 6, 4096, use_cache=False).to(DEVICE)
if "layers" in sys.argv:
    for layer in model.model.layers:
        layer.compile()
else:
    run = torch.compile(model)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    x = tokens(8, 256, 4096)
    run(x, labels=x).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
report(model)
