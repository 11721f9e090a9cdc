"""Language models whose logits are most of their memory, with each way that people write the head and the loss."""

import torch
from torch import nn
from torch.nn import functional

WIDTH, VOCABULARY, SHAPE = 32, 4099, (4, 128)
LOGITS = SHAPE[0] * SHAPE[1] * VOCABULARY * 4


def labels_for(logits):
    labels = torch.randint(VOCABULARY - 3, SHAPE, generator=torch.Generator().manual_seed(1))
    return labels.index_fill(1, torch.arange(9), -100).to(logits.device)


def cross_entropy(**options):
    def loss(logits):
        given = {name: value.to(logits.device) if name == "weight" else value for name, value in options.items()}
        return functional.cross_entropy(
            logits.float().view(-1, VOCABULARY), labels_for(logits).view(-1), **given
        ).mean()

    return loss


def shifted(logits):
    return functional.cross_entropy(
        logits[..., :-1, :].contiguous().view(-1, VOCABULARY), labels_for(logits)[:, 1:].reshape(-1)
    )


def unpadded(logits):
    return functional.cross_entropy(logits[..., :-3].reshape(-1, VOCABULARY - 3), labels_for(logits).view(-1))


def preference(logits):
    chosen = logits[:, :-1].log_softmax(-1).gather(2, labels_for(logits)[:, 1:, None].clamp(min=0)).sum((1, 2))
    return -functional.logsigmoid(chosen[:2] - chosen[2:]).mean()


def sequence_by_sequence(logits):
    pairs = zip(logits[:, :-1] / 0.8, labels_for(logits)[:, 1:, None].clamp(min=0), strict=True)
    return torch.stack([scores.log_softmax(-1).gather(-1, chosen) for scores, chosen in pairs]).mean()


def masked(logits):
    return cross_entropy()(logits.masked_fill(torch.arange(VOCABULARY, device=logits.device) > VOCABULARY - 3, -1e4))


LOSSES = {
    "mean": cross_entropy(),
    "sum": cross_entropy(reduction="sum"),
    "none": cross_entropy(reduction="none"),
    "class weights": cross_entropy(weight=torch.linspace(0.5, 2, VOCABULARY)),
    "label smoothing": cross_entropy(label_smoothing=0.1),
    "scaled and capped": lambda logits: cross_entropy()(torch.tanh(logits * 0.7 / 30) * 30),
    **{loss.__name__: loss for loss in (shifted, unpadded, preference, sequence_by_sequence, masked)},
}


class LanguageModel(nn.Module):
    def __init__(self, loss=LOSSES["mean"], bias=False, tied=False, frozen=False, body=None):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        self.body = body() if body else nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())
        self.head, self.loss = nn.Linear(WIDTH, VOCABULARY, bias=bias).requires_grad_(not frozen), loss
        if tied:
            self.table.weight = self.head.weight

    def forward(self, with_loss=True):
        tokens = (torch.arange(SHAPE[0] * SHAPE[1]).view(SHAPE) * 7 % VOCABULARY).to(self.head.weight.device)
        logits = self.head(self.body(self.table(tokens)))
        return (self.loss(logits), logits) if with_loss else logits
