import collections
import gc
import types
import weakref
from collections.abc import MutableMapping

import pytest
import torch

import torch_memkit as memkit
from tests.data.samples import Pair, assert_same_batch
from torch_memkit._nested import dense_tensors, map_tensors


class Wrapping(MutableMapping):
    def __init__(self, **items):
        self.inner = items

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


def nested(value):
    t = torch.tensor(value)
    mappings = [Wrapping(a=t), collections.OrderedDict(b=t), types.MappingProxyType({"c": t})]
    return {"mappings": mappings, "sequences": (Pair(t, "text"), [t, None, b"bytes", range(3)])}


def test_mapping_keeps_types_and_leaves_the_original_alone():
    original = nested(1)
    assert_same_batch(map_tensors(lambda t: t + 1, original), nested(2))
    assert_same_batch(original, nested(1))


def test_a_shared_container_is_visited_once():
    doubling = [torch.ones(1)]
    for _ in range(100):
        doubling = [doubling, doubling]
    assert len(list(dense_tensors(doubling))) == 1
    mapped = map_tensors(torch.neg, doubling)
    assert mapped[0] is mapped[1]


def test_nesting_past_the_limit_is_refused():
    deep, cyclic = [torch.ones(1)], []
    cyclic.append(cyclic)
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(ValueError, match="200 levels"):
        memkit.materialize(deep)
    with pytest.raises(ValueError, match="contains itself"):
        map_tensors(torch.neg, cyclic)


def test_walking_keeps_no_tensor_alive():
    gc.disable()
    try:
        tensor = torch.ones(1)
        reference = weakref.ref(tensor)
        list(dense_tensors([tensor])), map_tensors(torch.neg, [tensor]), memkit.materialize([tensor])
        del tensor
        assert reference() is None
    finally:
        gc.enable()
