import collections
import pickle
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.data import DataLoader, default_collate

import torch_memkit as memkit
from tests.cuda.support import active_blocks, delay, emulator_only, holds
from tests.cuda_emulator.controls import count
from tests.data.samples import BATCHES, assert_same_batch, tensors_in
from tests.pinned.layouts import LAYOUTS
from tests.support import assert_same, both_ways, run_python


def test_empty_takes_torchs_arguments_and_the_pools_memory():
    before = active_blocks()
    tensor = memkit.empty((2, 3, 4, 5), dtype=torch.half, pin_memory=True, memory_format=torch.channels_last)
    assert tensor.is_pinned() and active_blocks() == before + 1
    assert (tensor.dtype, tensor.stride()) == (torch.half, (60, 1, 15, 3))
    assert not memkit.empty(3).is_pinned()
    assert memkit.empty(0, pin_memory=True).numel() == 0
    with pytest.raises(RuntimeError, match="CPU"):
        memkit.empty(3, pin_memory=True, device="cuda")


@pytest.mark.parametrize("name", LAYOUTS)
def test_pin_keeps_values_and_strides(name):
    source, before = LAYOUTS[name](), active_blocks()
    pinned = memkit.pin(source)
    assert_same(pinned, source)
    if source.numel():
        assert pinned.is_pinned() and not source.is_pinned() and active_blocks() == before + 1
        assert memkit.pin(pinned) is pinned


def test_gradients_flow_through_pin():
    leaf = torch.randn(4, 1).expand(4, 3).requires_grad_()
    pinned = memkit.pin(leaf)
    assert pinned.is_pinned()
    (pinned * torch.arange(3)).sum().backward()
    assert_same(leaf.grad.contiguous(), torch.arange(3.0).repeat(4, 1))


def test_pin_walks_containers_modules_and_self_pinning_objects():
    from transformers import BatchEncoding

    class Custom:
        def pin_memory(self):
            return torch.ones(2).pin_memory()

    shared, module, before = torch.ones(2), nn.Linear(2, 2), active_blocks()
    source = BatchEncoding({"ids": shared, "rest": collections.deque([shared, "text", module, Custom()])})
    pinned = memkit.pin(source)
    assert type(pinned) is BatchEncoding and source["ids"] is shared
    assert pinned["ids"] is pinned["rest"][0] and pinned["ids"].is_pinned()
    assert module.weight.is_pinned() and pinned["rest"][3].is_pinned()
    assert active_blocks() == before + 4


def test_a_wrapper_subclass_keeps_its_class_and_pins_its_inner_tensors():
    pinned = memkit.pin(TwoTensor(torch.ones(3), torch.zeros(3)))
    assert type(pinned) is TwoTensor and pinned.a.is_pinned() and pinned.b.is_pinned()
    assert memkit.pin(pinned) is pinned
    assert_same(pinned.b, torch.zeros(3))


@pytest.mark.parametrize("function", [memkit.pin, memkit.pin_])
def test_a_device_tensor_is_a_clear_error_and_nothing_changes(function):
    module = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match="cannot pin a tensor on cuda:0"):
        function([module, torch.empty(2, device="cuda")])
    assert not module.weight.is_pinned()


def test_factories_inside_pinned_alloc_are_born_pinned_and_nothing_else_is():
    def make():
        born = [torch.randn(9), torch.arange(5), torch.tensor([1, 2]), torch.randperm(9), torch.ones_like(torch.eye(2))]
        born += [torch.scalar_tensor(1), torch.tril_indices(3, 3)]
        return born, [
            torch.from_numpy(np.ones(2)),
            born[0] + 1,
            nn.Conv2d(2, 2, 3)(torch.ones(2, 2, 32, 32)),
            torch.zeros(2, device="cuda"),
        ]

    torch.manual_seed(0)
    expected = make()
    torch.manual_seed(0)
    with memkit.pinned_alloc():
        born, others = make()
    assert all(tensor.is_pinned() for tensor in born)
    assert not any(tensor.is_pinned() for tensor in [*others, torch.ones(2)])
    for ours, theirs in zip(born + others, expected[0] + expected[1], strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("order", [1, -1])
def test_lazy_and_pinned_contexts_nest_in_either_order(order):
    outer, inner = [memkit.lazy_alloc, memkit.pinned_alloc][::order]
    before = active_blocks()
    with outer(), inner():
        tensor = torch.full((9,), 3.0)
    assert memkit.is_lazy(tensor) and tensor.is_pinned() and active_blocks() == before
    assert memkit.materialize(tensor).is_pinned() and active_blocks() == before + 1
    assert holds(tensor, 3)


def test_pin_reads_a_lazy_tensor():
    lazy, eager = both_ways(lambda: torch.randn(40))
    with memkit.lazy_alloc():
        pinned = memkit.pin(lazy)
    assert pinned.is_pinned()
    assert_same(pinned, eager)


@pytest.mark.parametrize("name", BATCHES)
def test_collate_equals_default_collate_and_is_pinned(name):
    batch = BATCHES[name]()
    collated = pickle.loads(pickle.dumps(memkit.collate))(batch)
    assert_same_batch(collated, default_collate(batch))
    assert all(tensor.is_pinned() for tensor in tensors_in(collated) if tensor.numel())


def test_collate_writes_a_batch_once():
    samples = [torch.randn(3, 64, 64) for _ in range(8)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        assert memkit.collate(samples).is_pinned()
    assert max(event.cpu_memory_usage for event in profile.events()) < samples[0].nbytes


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_collate_starts_no_cuda_in_a_worker(context):
    memkit.pin(torch.ones(1))
    options = {"num_workers": 1, "multiprocessing_context": context, "collate_fn": collate_and_report}
    [(batch, started)] = DataLoader(torch.arange(4.0), 4, **options)
    assert not started and not batch.is_pinned()
    assert_same(batch, torch.arange(4.0))


def collate_and_report(samples):
    return memkit.collate(samples), torch.cuda.is_initialized()


def test_pin_in_place_keeps_the_address_and_can_be_undone():
    tensors = [torch.randn(1000), torch.from_numpy(np.ones(1000)), torch.ones(1000).share_memory_()]
    addresses = [tensor.data_ptr() for tensor in tensors]
    for _ in range(2):
        assert memkit.pin_([*tensors, tensors[0][5:]])[0] is tensors[0]
        assert all(tensor.is_pinned() for tensor in tensors) and tensors[2].is_shared()
        assert memkit.unpin_(tensors) is tensors
        assert not any(tensor.is_pinned() for tensor in tensors)
    assert [tensor.data_ptr() for tensor in tensors] == addresses
    assert memkit.unpin_(memkit.pin(tensors[0])).is_pinned()


def test_memory_pinned_in_place_outlives_its_unfinished_copy():
    source = memkit.pin_(torch.ones(1000))
    with torch.cuda.stream(delay(torch.cuda.Stream())):
        copy = source.to("cuda", non_blocking=True)
    del source
    overwriting = [torch.zeros(1000) for _ in range(20)]
    assert holds(copy, 1) and overwriting


def test_an_address_can_be_pinned_in_place_again_after_its_tensor_is_dropped():
    array = np.ones(100_000)
    for size in range(1000, 100_000, 9000):
        assert memkit.pin_(torch.ones(size)).is_pinned()
        alias = memkit.pin_(torch.from_numpy(array[:size]))
        memkit.pinned.empty_cache()
        assert alias[-1:].is_pinned() and holds(alias.cuda(), 1)
        del alias


@emulator_only
@pytest.mark.parametrize("shared", [False, True])
def test_a_dropped_tensor_unlocks_itself(shared):
    before = count("pinned_bytes")
    tensor = memkit.pin_(torch.ones(1001).share_memory_() if shared else torch.ones(1001))
    assert count("pinned_bytes") == before + 4004
    del tensor
    deadline = time.monotonic() + 30
    while count("pinned_bytes") != before:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_resizing_a_tensor_pinned_in_place_keeps_its_values():
    tensor = memkit.pin_(torch.ones(1000)).resize_(100_000)
    assert not tensor.is_pinned() and holds(tensor[:1000], 1)


def test_with_no_compiler_pinning_warns_once_and_uses_torchs_allocator(tmp_path):
    script = """
        import warnings

        warnings.simplefilter("always")
        tensors = [memkit.pin(torch.ones(3)), memkit.empty(3, pin_memory=True), memkit.collate([torch.ones(3)])]
        assert all(tensor.is_pinned() for tensor in tensors)
    """
    result = run_python(script, CXX="no-such-compiler", TORCH_MEMKIT_CACHE=str(tmp_path))
    assert result.stderr.count("torch-memkit build") == 1
