"""Batches of every kind that default_collate knows."""

import collections
import types
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from tests.support import assert_same

Pair = collections.namedtuple("Pair", "image label")


def batch_of(sample):
    return lambda: [sample(i) for i in range(4)]


BATCHES = {
    "tensors": batch_of(lambda i: torch.randn(3, 5)),
    "scalars": batch_of(lambda i: torch.tensor(i)),
    "empty": batch_of(lambda i: torch.empty(0, 2)),
    "permuted": batch_of(lambda i: torch.randn(6, 7, 3).permute(2, 0, 1)),
    "channels_last": batch_of(lambda i: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)),
    "mixed_dtypes": batch_of(lambda i: torch.ones(3, dtype=[torch.int32, torch.float64][i % 2])),
    "with_grad": batch_of(lambda i: torch.randn(3, requires_grad=True)),
    "numbers": batch_of(lambda i: (i, i / 3, i > 1, np.float32(i), f"text {i}", b"bytes")),
    "arrays": batch_of(lambda i: np.full((2, 3), i, np.uint8)),
    "named_tuple": batch_of(lambda i: Pair(torch.randn(3), i)),
    "mappings": batch_of(lambda i: collections.UserDict(a=[torch.randn(2), i], b=types.MappingProxyType({"c": i}))),
}


def tensors_in(batch):
    if isinstance(batch, torch.Tensor):
        return [batch]
    if isinstance(batch, str | bytes) or not isinstance(batch, Mapping | Sequence):
        return []
    return [tensor for item in (batch.values() if isinstance(batch, Mapping) else batch) for tensor in tensors_in(item)]


def assert_same_batch(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert_same(actual, expected)
    elif isinstance(expected, Mapping):
        assert_same_batch(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same_batch(ours, theirs)
    else:
        assert actual == expected
