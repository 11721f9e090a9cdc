"""The peer of `contrastive.py`, with sentence-transformers' cached loss. Its argument is the mini-batch."""

import sys

import torch
from _job import DEVICE, report, start, tokens
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
from transformers import BertModel  # noqa: F401 (imported before memory is measured)

start()
encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=DEVICE).train()
loss = CachedMultipleNegativesRankingLoss(encoder, mini_batch_size=int(sys.argv[1]))
optimizer = torch.optim.AdamW(encoder.parameters(), 2e-5)
for _ in range(3):
    batches = [tokens(64, length) for length in (24, 40)]
    loss([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in batches], None).backward()
    optimizer.step()
    optimizer.zero_grad()
report(encoder)
