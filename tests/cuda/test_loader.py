import gc
import random

import pytest
import torch
from torch import nn
from torch.utils import data

import torch_memkit as memkit
from tests.cuda.support import delay, emulator_only, holds, on_device, racing, stalled
from tests.cuda_emulator.controls import count
from tests.data import datasets
from tests.data.datasets import Samples, arena_bytes
from tests.data.samples import BATCHES, assert_same_batch, tensors_in
from tests.support import assert_same_module
from torch_memkit.data import _prefetch

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes in total)")


def h2d_stream():
    with memkit.stream_role("h2d") as stream:
        return stream


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", ["permuted", "numbers", "named_tuple", "arrays"])
def test_pinned_batches_equal_torchs(name, workers):
    samples = [(sample, datasets.numbered(1)) for sample in BATCHES[name]()]
    ours, theirs = (
        list(k(samples, 2, num_workers=workers, pin_memory=True)) for k in (memkit.DataLoader, data.DataLoader)
    )
    assert_same_batch(ours, theirs)
    assert all(tensor.is_pinned() for tensor in tensors_in(ours))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_object_with_its_own_pin_memory_is_asked(workers):
    options = {"num_workers": workers, "pin_memory": True, "collate_fn": datasets.SelfPinning}
    [batch] = memkit.DataLoader(Samples(datasets.numbered, 2), 2, **options)
    assert batch.pinned_itself and batch.data.is_pinned() and holds(batch.data[1], 1)


def test_a_large_batch_is_pinned_where_the_worker_wrote_it():
    before = memkit.pinned.stats()["active_bytes.allocated"]
    batches = list(memkit.DataLoader(Samples(datasets.numbered, 9), num_workers=1, pin_memory=True))
    assert all(batch.is_pinned() for batch in batches)
    assert memkit.pinned.stats()["active_bytes.allocated"] == before


@emulator_only
def test_batches_are_still_pinned_when_the_driver_refuses(monkeypatch):
    monkeypatch.setenv("CUDA_EMULATOR_NO_REGISTER", "1")
    [batch] = memkit.DataLoader([datasets.numbered(3)], num_workers=1, pin_memory=True)
    assert batch.is_pinned() and holds(batch, 3)


def test_a_dropped_batch_is_not_overwritten_while_it_is_copied():
    batches = iter(memkit.DataLoader(Samples(datasets.numbered, 60), num_workers=1, pin_memory=True))
    first = next(batches)
    address = first.data_ptr()
    with stalled(torch.cuda.Stream()) as stream:
        with torch.cuda.stream(stream):
            copy = first[0, 5:].to("cuda", non_blocking=True)
        del first
        assert address not in [next(batches).data_ptr() for _ in range(20)]
    assert holds(copy, 0)
    assert address in [batch.data_ptr() for batch in batches]


@pytest.mark.parametrize("workers", [0, 2])
def test_device_batches_equal_torchs_though_the_loop_draws_random_numbers_too(workers):
    def run(loader, move):
        torch.manual_seed(0), random.seed(0), datasets.np.random.seed(0)
        return [(move(batch), torch.rand(1), random.random()) for _ in range(2) for batch in loader]

    samples, options = Samples(datasets.augmented, 9), {"batch_size": 2, "shuffle": True, "num_workers": workers}
    expected = run(data.DataLoader(samples, **options), lambda batch: memkit.to_device(batch, "cuda"))
    assert_same_batch(run(memkit.DataLoader(samples, **options, device="cuda"), lambda batch: batch), expected)


def draws_at(positions):
    for position in range(6):
        yield torch.rand(4) if position in positions else torch.zeros(4)


def drawing_loop(loader, positions):
    torch.manual_seed(0)
    return [(batch.cpu(), torch.rand(1) if place in positions else None) for place, batch in enumerate(loader)]


@pytest.mark.parametrize(("by_loader", "by_step"), [({3}, set()), ({3}, {0}), ({3}, {3, 4}), ({0, 5}, range(6))])
def test_a_loader_that_draws_for_only_some_batches_gives_a_plain_loops_numbers(by_loader, by_step):
    expected = drawing_loop(draws_at(by_loader), by_step)
    assert_same_batch(drawing_loop(memkit.prefetch(draws_at(by_loader), "cuda"), by_step), expected)


def test_if_both_first_draw_around_the_same_batch_it_raises():
    with pytest.raises(RuntimeError, match="have both drawn from torch's global generator"):
        drawing_loop(memkit.prefetch(draws_at({3}), "cuda"), {2})


@emulator_only
def test_many_short_epochs_on_a_device_keep_memory_flat():
    def epochs(number):
        for _ in range(number):
            for batch in loader:
                assert batch.is_cuda
            torch.cuda.synchronize()  # A device that falls further behind needs more blocks.
        gc.collect()
        memkit.pinned.empty_cache()
        return count("pinned_bytes"), torch.cuda.memory_reserved(), arena_bytes()

    loader = memkit.DataLoader(Samples(datasets.numbered, 6), num_workers=1, device="cuda")
    assert epochs(2) == epochs(15)


class Counting:
    """A loader that can be resumed."""

    def __init__(self):
        self.position, self.epoch = 0, None

    def __len__(self):
        return 5

    def __iter__(self):
        while self.position < 5:
            self.position += 1
            yield torch.full((1024,), float(self.position))

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_prefetch_runs_one_ahead_without_blocking_and_forwards_the_rest():
    source = Counting()
    loader = memkit.prefetch(source, "cuda")
    loader.set_epoch(3)
    with stalled(h2d_stream()):
        first = next(iter(loader))
    assert (len(loader), source.epoch, source.position) == (5, 3, 2) and holds(first, 1)
    assert loader.state_dict() == {"position": 1}
    loader.load_state_dict(loader.state_dict())
    assert [(batch[0].item(), loader.state_dict()["position"]) for batch in loader] == [(i, i) for i in range(2, 6)]
    assert not hasattr(memkit.prefetch([], "cuda"), "state_dict")


def test_an_error_comes_with_its_own_batch():
    batches = iter(memkit.DataLoader(Samples(datasets.raises_at_one, 3), device="cuda"))
    assert holds(next(batches), -1)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert holds(next(batches), 1)


def test_a_loader_may_refill_its_own_pinned_buffer():
    buffer = memkit.empty(1024, pin_memory=True)
    delay(h2d_stream())
    batches = list(memkit.prefetch((buffer.fill_(value) for value in range(3)), "cuda"))
    assert all(holds(batch, value) for value, batch in enumerate(batches))


def test_a_packed_sequence_keeps_its_sizes_on_the_host():
    [packed] = memkit.prefetch([nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])], "cuda")
    assert packed.data.is_cuda and packed.batch_sizes.is_cpu


@pytest.mark.parametrize("protected", [True, False])
@pytest.mark.parametrize("slow", ["upload", "step"])
def test_steps_wait_for_uploads_and_uploads_leave_steps_their_memory(slow, protected, monkeypatch):
    if not protected:
        monkeypatch.setattr(_prefetch, "record_stream", lambda *args: None)
        monkeypatch.setattr(torch.cuda.Stream, "wait_event", lambda *args: None)
    values = [70 + 10 * protected + step for step in range(6)]
    targets = [on_device(0) for _ in values]
    delay(h2d_stream() if slow == "upload" else torch.cuda.current_stream())
    with racing(not protected):
        for target, batch in zip(targets, memkit.prefetch([torch.ones(1024) * v for v in values], "cuda"), strict=True):
            target.copy_(batch)
    assert all(map(holds, targets, values)) == protected


@pytest.mark.parametrize("workers", [0, 1])
def test_training_through_accelerate_equals_plain_torch(workers):
    from accelerate import Accelerator

    def train(kind, wrap):
        torch.manual_seed(0)
        accelerator = Accelerator(gradient_accumulation_steps=3)
        model = nn.Linear(4, 1)
        optimizer, loader = (
            torch.optim.SGD(model.parameters(), 0.1),
            kind(torch.randn(14, 4), 2, True, num_workers=workers),
        )
        model, optimizer, loader = accelerator.prepare(
            model, optimizer, loader, device_placement=[True, True, not wrap]
        )
        loader, steps = memkit.prefetch(loader, accelerator.device) if wrap else loader, []
        for epoch in range(2):
            loader.set_epoch(epoch)
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch).square().sum())
                    optimizer.step(), optimizer.zero_grad()
                steps.append(accelerator.sync_gradients)
        return model, steps

    ours, theirs = train(memkit.DataLoader, wrap=True), train(data.DataLoader, wrap=False)
    assert ours[1] == theirs[1] == [False, False, True, False, False, True, True] * 2
    assert_same_module(ours[0], theirs[0])
