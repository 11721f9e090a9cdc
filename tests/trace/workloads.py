"""Small jobs to record. Each function builds one, and returns its step."""

import threading

import torch
from torch import nn
from torch.nn import functional as F


def training(model, optimizer, loss):
    def step():
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()

    return step


def convolutional(size=16):
    blocks = [(nn.Conv2d(width, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(True)) for width in (3, 16, 16)]
    model = nn.Sequential(*sum(blocks, ()), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5))
    images, labels = torch.randn(4, 3, size, size), torch.randint(5, (4,))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=True)
    return training(model, optimizer, lambda model: F.cross_entropy(model(images), labels))


def transformer(optimizer=torch.optim.AdamW, dropout=0.1, autocast=False, layers=2, length=12, **options):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout, batch_first=True)
    model = nn.Sequential(nn.Embedding(300, 32), nn.TransformerEncoder(layer, layers), nn.Linear(32, 300))
    tokens = torch.randint(300, (3, length + 1))

    def loss(model):
        with torch.autocast("cpu", enabled=autocast):
            return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    return training(model, optimizer(model.parameters(), **options), loss)


def recurrent(kind):
    model, steps = kind(6, 8, num_layers=2, bidirectional=True), torch.randn(5, 3, 6)

    def loss(model):
        packed = model(nn.utils.rnn.pack_padded_sequence(steps, [5, 4, 2]))[0]
        return model(steps)[0].square().mean() + nn.utils.rnn.pad_packed_sequence(packed)[0].mean()

    return training(model, torch.optim.RMSprop(model.parameters()), loss)


def recommender():
    model = nn.ModuleList([nn.EmbeddingBag(7, 4, mode="max"), nn.EmbeddingBag(9, 4), nn.Embedding(5, 4, sparse=True)])
    ids, offsets = torch.randint(5, (11,)), torch.tensor([0, 2, 7])

    def loss(model):
        scores = model[0](ids, offsets) * model[1](ids, offsets) + model[2](ids[:3])
        return F.binary_cross_entropy(scores.sigmoid(), torch.ones(3, 4))

    return training(model, torch.optim.Adagrad(model.parameters()), loss)


def indexing():
    table, rows, counts = torch.randn(6, 5, requires_grad=True), torch.tensor([4, 0, 2]), torch.tensor([3, 0, 1])

    def step():
        mask = table > 0.3
        copy = table.clone()
        copy[mask] = table[mask] * 2
        copy[rows, rows] += 1
        parts = [
            copy.gather(1, table.topk(2).indices),
            copy.index_select(0, rows + 1).repeat_interleave(counts, 0),
            copy.masked_scatter(mask, table.masked_select(mask)),
            torch.zeros(6, 5).index_add(0, mask.nonzero()[:2, 0], copy[:2]),
            F.one_hot(rows).float() @ copy[:5],
        ]
        sum(part.sum() for part in parts).backward()
        return rows // (counts + 1), rows % torch.tensor([2, 3, 4])

    return step


def in_place():
    left, right = torch.randn(8, 8), torch.randn(8, 8)

    def step():
        out = torch.empty(0)
        torch.mm(left, right.t(), out=out)
        torch.add(out[2:4], 1.5, out=left[:2]).t_().unsqueeze_(0).mul_(0.5)
        out.resize_(20, 8).zero_().view(torch.int32).add_(1)
        return torch.empty(0).set_(right.untyped_storage(), 8, (8,), (1,)).masked_fill(left[0] > 0, -torch.inf)

    return step


def threads():
    steps = [convolutional(), transformer(layers=1)]

    def step():
        running = [threading.Thread(target=work) for work in steps]
        for thread in running:
            thread.start()
        for thread in running:
            thread.join()

    return step


WORKLOADS = {
    "convolutional": convolutional,
    "transformer": transformer,
    "deep-attention-foreach": lambda: transformer(dropout=0.0, layers=6, foreach=True),
    "autocast-fused": lambda: transformer(autocast=True, fused=True),
    "lstm": lambda: recurrent(nn.LSTM),
    "gru": lambda: recurrent(nn.GRU),
    "recommender": recommender,
    "indexing": indexing,
    "in-place": in_place,
    "threads": threads,
}
