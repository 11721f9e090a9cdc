import copy
import gc
import multiprocessing
import os
import pickle
import random
import threading
import tracemalloc
from collections import namedtuple
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import torch_memkit as memkit
from tests.support import MiB, assert_same, run_python

Box = namedtuple("Box", "left top")


def record(index):
    return {"path": f"images/{index:08}.jpg", "label": index % 10, "box": [index / 3, 1.0, 2.0, 3.0]}


class FailsToLoad(Exception):
    def __init__(self, first, second):
        super().__init__(first)


class Blocks(torch.utils.data.Dataset):
    """Each sample has the identity of the block in the process that read it."""

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index], os.fstat(self.items._descriptor).st_ino


@pytest.mark.parametrize("length", [0, 1, 7])
def test_indices_slices_and_iteration_are_a_lists(length):
    items = [record(index) for index in range(length)]
    shared, choose = memkit.share(iter(items)), random.Random(length).choice
    assert len(shared) == length and list(shared) == items and list(reversed(shared)) == items[::-1]
    assert shared == items and items == shared and shared != [*items, 1] and bool(shared) == bool(items)
    for index in range(-length, length):
        assert shared[index] == shared[np.int64(index)] == shared[torch.tensor(index)] == items[index]
        assert items[index] in shared and shared.index(items[index]) == index % length
    for index in (length, -length - 1, 1 << 70):
        with pytest.raises(IndexError):
            shared[index]
    bounds = [None, *range(-9, 10)]
    for part in (slice(choose(bounds), choose(bounds), choose([None, 1, 2, -1, -3])) for _ in range(200)):
        assert shared[part] == items[part]
    for index in ("0", 0.0, None, [0]):
        with pytest.raises(TypeError):
            shared[index]


def test_items_keep_their_types():
    items = [None, True, 1 << 80, -0.0, "é\ud800", b"\0", (1, [2]), {3}, Box(1, 2), Path("a"), np.float16(3), ""]
    assert list(map(repr, memkit.share(items))) == list(map(repr, items))
    assert memkit.share([np.arange(6).reshape(2, 3).T])[0].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_tensors_keep_their_bits_and_layout():
    numbers = torch.randn(2, 3, 4, 5)
    tensors = [
        *(numbers.to(dtype) for dtype in (torch.bfloat16, torch.bool, torch.int64, torch.float8_e4m3fn)),
        numbers.contiguous(memory_format=torch.channels_last),
        numbers[0, 0].T,
        torch.tensor(float("nan")),
        torch.randn(3, dtype=torch.complex64).conj(),
        torch.empty(0, 3),
        torch.randn(3, requires_grad=True),
    ]
    for ours, theirs in zip(memkit.share(tensors), tensors, strict=True):
        assert_same(ours, theirs)
    assert torch.equal(memkit.share([numbers.to_sparse()])[0].to_dense(), numbers)


def test_the_rows_of_a_matrix_take_the_room_of_the_matrix():
    matrix = torch.randn(200, 1000)
    shared = memkit.share(matrix)
    assert torch.equal(torch.stack(list(shared)), matrix)
    assert len(shared._block) < 1.1 * matrix.nbytes


def test_nothing_can_change_it():
    source = [record(0)]
    shared = memkit.share(source)
    source[0]["label"] = shared[0]["label"] = 5
    assert shared[0] == record(0)
    with pytest.raises(TypeError):
        shared[0] = 1
    for change in (lambda file: os.pwrite(file, b"x", 0), lambda file: os.ftruncate(file, 0)):
        with pytest.raises(PermissionError):
            change(shared._descriptor)


def test_an_object_that_a_generator_changes_is_stored_as_it_was_each_time():
    def reusing():
        item = []
        for index in range(3):
            item.append(index)
            yield item

    assert memkit.share(reusing()) == [[0], [0, 1], [0, 1, 2]]


@pytest.mark.parametrize("bad", [lambda: 0, {"lock": threading.Lock()}, FailsToLoad(1, 2)])
def test_an_item_that_cannot_be_stored_is_named_and_nothing_stays_open(bad):
    gc.collect()
    descriptors = psutil.Process().num_fds()
    with pytest.raises(TypeError, match="cannot share item 2,"):
        memkit.share([0, 1, bad, 3])
    with pytest.raises(ZeroDivisionError):
        memkit.share(1 / number for number in (1, 0))
    memkit.share([1])
    assert psutil.Process().num_fds() == descriptors


def test_a_copy_shares_the_block_and_a_pickle_is_a_list():
    shared = memkit.share(map(record, range(3)))
    assert copy.copy(shared) is copy.deepcopy(shared) is memkit.share(shared) is shared
    loaded = pickle.loads(pickle.dumps(shared))
    assert type(loaded) is list and loaded == list(shared)


def test_the_list_never_exists():
    tracemalloc.start()
    try:
        shared = memkit.share(map(record, range(50_000)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * MiB and shared[-1] == record(49_999)


@pytest.mark.parametrize("loader", [torch.utils.data.DataLoader, memkit.DataLoader])
@pytest.mark.parametrize("start", multiprocessing.get_all_start_methods())
def test_workers_read_the_one_block(start, loader):
    shared = memkit.share(map(record, range(20)))
    batches = list(loader(Blocks(shared), batch_size=4, num_workers=1, multiprocessing_context=start))
    assert [path for batch, _ in batches for path in batch["path"]] == [item["path"] for item in shared]
    assert {int(block) for _, blocks in batches for block in blocks} == {os.fstat(shared._descriptor).st_ino}


@pytest.mark.real_memory
def test_a_worker_that_reads_all_items_copies_none():
    run_python("""
        import gc, psutil

        def own_memory(batch):
            return int(next(line for line in open("/proc/self/smaps_rollup") if "Private_Dirty" in line).split()[1])

        def growth(items):
            sizes = list(torch.utils.data.DataLoader(items, 1000, num_workers=1, collate_fn=own_memory))
            return sizes[-1] - sizes[1]

        items = [{"path": str(index), "box": [index / 3] * 4} for index in range(200_000)]
        shared = memkit.share(items)
        assert shared == items
        gc.freeze()
        ours, plain = growth(shared), growth(items)
        assert ours < plain / 5, (ours, plain)
    """)
