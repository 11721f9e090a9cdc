import gc
import inspect
import multiprocessing
import os
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import torch_memkit as memkit
from tests.data import datasets
from tests.data.datasets import Samples, arena_bytes
from tests.data.samples import BATCHES, Pair, assert_same_batch
from tests.pinned.layouts import LAYOUTS
from tests.support import MiB, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes in total|no accelerator)")


def epochs(kind, dataset, options):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    loader = kind(dataset, **options())
    return [list(loader), list(loader), torch.get_rng_state()]


def assert_same_as_torch(dataset, options):
    assert_same_batch(epochs(memkit.DataLoader, dataset, options), epochs(data.DataLoader, dataset, options))


def reseed(worker):
    torch.manual_seed(worker)


OPTIONS = {
    "no_workers": lambda: {"batch_size": 3, "shuffle": True},
    "shuffled": lambda: {"batch_size": 3, "shuffle": True, "num_workers": 2},
    "persistent": lambda: {"batch_size": 4, "num_workers": 2, "persistent_workers": True, "drop_last": True},
    "unbatched": lambda: {"batch_size": None, "num_workers": 1, "prefetch_factor": 1, "timeout": 60},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1), "num_workers": 1},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(10), 3, 1), "num_workers": 2},
    "batch_sampler": lambda: {"batch_sampler": [[9], [0, 1, 2, 3], [4, 4]], "num_workers": 2, "worker_init_fn": reseed},
    "pinned": lambda: {"batch_size": 5, "num_workers": 1, "pin_memory": True},
    "spawn": lambda: {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
    "forkserver": lambda: {"num_workers": 1, "multiprocessing_context": "forkserver", "persistent_workers": True},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_batches_order_and_seeds_equal_torchs(name):
    assert_same_as_torch(Samples(datasets.augmented, 10), OPTIONS[name])


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_iterable_datasets_equal_torchs(workers, persistent):
    options = {"batch_size": 2, "num_workers": workers, "persistent_workers": persistent}
    assert_same_as_torch(datasets.Stream(), lambda: options)


def test_every_argument_can_be_given_by_position():
    defaults = [parameter.default for parameter in inspect.signature(data.DataLoader).parameters.values()]
    loader = memkit.DataLoader(range(4), 2, *defaults[2:13], device="cpu")
    assert isinstance(loader, data.DataLoader) and len(loader) == len(iter(loader)) == 2
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


@pytest.mark.parametrize("name", sorted(set(BATCHES) - {"with_grad", "mixed_dtypes", "mappings"}))
def test_every_kind_of_sample_equals_torchs(name):
    assert_same_as_torch(BATCHES[name](), lambda: {"batch_size": 2, "num_workers": 1})


def test_a_users_collate_keeps_strides_aliases_and_unusual_tensors():
    def collate(samples):
        base = data.default_collate(samples)
        unusual = [torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(2)), torch.ones(999, 999)[:, 0]]
        return [base, base, base[:, 1:], *[make() for make in LAYOUTS.values()][:-3], *unusual, np.float32(1)]

    assert_same_as_torch(
        Samples(datasets.numbered, 4), lambda: {"batch_size": 2, "num_workers": 1, "collate_fn": collate}
    )
    [batch] = memkit.DataLoader(Samples(datasets.numbered, 2), 2, num_workers=1, collate_fn=collate)
    batch[2].fill_(7)
    assert batch[0] is batch[1] and batch[0][:, :2].tolist() == [[0, 7], [1, 7]]


def test_transformers_padding_collator_equals_torchs():
    from transformers import AutoTokenizer, DataCollatorWithPadding

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")
    samples = [tokenizer("word " * length) for length in (3, 900, 5, 7, 1000) * 4]
    options = {"batch_size": 10, "num_workers": 1, "collate_fn": DataCollatorWithPadding(tokenizer)}
    assert_same_as_torch(samples, lambda: options)


def test_out_of_order_delivers_everything_without_waiting_for_the_slow_batch():
    first_seen = multiprocessing.Event()
    samples = Samples(lambda index: (index or first_seen.wait(60), datasets.numbered(index))[1], 8)
    seen = []
    for batch in memkit.DataLoader(samples, num_workers=2, in_order=False):
        seen.append(int(batch[0, 0]))
        first_seen.set()
    assert seen[0] != 0 and sorted(seen) == list(range(8))


@pytest.mark.parametrize("keep", [lambda t: t, lambda t: t[0, 5:], lambda t: t.numpy()], ids=list("tvn"))
def test_whatever_is_kept_is_never_overwritten(keep):
    loader = memkit.DataLoader(Samples(datasets.numbered, 40), num_workers=2, persistent_workers=True)
    kept = [keep(batch) for index, batch in enumerate(loader) if index % 3 == 0]
    for _ in loader:
        pass
    del loader
    assert [(part.min(), part.max()) for part in kept] == [(i, i) for i in range(0, 40, 3)]


def test_a_buffer_that_the_worker_keeps_is_not_shared_with_the_consumer():
    def collate(samples, kept=[]):  # noqa: B006
        kept[:] = kept or [data.default_collate(samples)]
        return kept[0].copy_(samples[0])

    batches = list(memkit.DataLoader(Samples(datasets.numbered, 9), num_workers=1, collate_fn=collate))
    assert [batch.unique().tolist() for batch in batches] == [[i] for i in range(9)]


def test_a_forked_child_keeps_seeing_its_batch_and_then_lets_it_go():
    batches = iter(memkit.DataLoader(Samples(datasets.numbered, 200), num_workers=1))
    batch, go = next(batches), multiprocessing.Event()
    address = batch.data_ptr()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(bool(go.wait(60) and batch.numpy().any()))
    )
    child.start()
    batch = None
    assert address not in [next(batches).data_ptr() for _ in range(50)]
    go.set()
    child.join()
    assert child.exitcode == 0
    assert address in [batch.data_ptr() for batch in batches]


def test_growing_batches_two_iterators_and_early_breaks():
    samples = Samples(lambda index: torch.full((datasets.LARGE * (1 + index**2),), index), 12)
    loader = memkit.DataLoader(samples, num_workers=2)
    for index, pair in enumerate(zip(loader, loader, strict=True)):
        assert all(torch.equal(batch[0], samples[index]) for batch in pair)
    del pair
    loader = memkit.DataLoader(
        Samples(lambda index: torch.full((MiB,), index), 50), num_workers=1, persistent_workers=True
    )
    for _ in range(40):
        assert not next(iter(loader)).any()
    assert arena_bytes() < 65 * MiB


def test_memory_stays_bounded_when_labels_are_kept_and_shrinks_when_batches_are_dropped():
    gc.collect()
    samples = Samples(lambda index: (torch.ones(MiB), index), 100)
    loader = memkit.DataLoader(samples, num_workers=1, persistent_workers=True)
    labels = [label for _, label in loader]
    assert arena_bytes() < 65 * MiB
    assert len(list(loader)) == 100 and arena_bytes() > 400 * MiB
    assert sum(1 for _ in loader) == 100 and arena_bytes() < 200 * MiB
    del loader
    assert arena_bytes() == 0 and torch.cat(labels).tolist() == list(range(100))


def test_many_kept_batches_need_few_descriptors_and_nothing_leaks():
    run_python("""
        import gc, multiprocessing, os, resource
        from tests.data.datasets import Samples, arena_bytes, numbered

        def open_files():
            gc.collect()
            return len(os.listdir("/proc/self/fd"))

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        loader = memkit.DataLoader(Samples(numbered, 1000), num_workers=2)
        assert [batch[0, -1] for batch in list(loader)] == list(range(1000))
        before = open_files()
        for _ in range(10):
            for batch in loader:
                next(iter(loader))
                break
        del batch
        assert not multiprocessing.active_children() and arena_bytes() == 0
        assert open_files() <= before + 4  # The threads of the last queues may still be closing theirs.
    """)


def test_large_batches_use_no_dev_shm():
    def collate(samples):
        return [data.default_collate(samples), torch.stack(samples)]

    [batch] = memkit.DataLoader([torch.ones(5 * MiB)] * 4, 4, num_workers=1, collate_fn=collate)
    assert arena_bytes() >= 160 * MiB and not any(tensor.is_shared() for tensor in batch)
    assert all(tensor.sum() == 20 * MiB for tensor in batch)


def test_a_workers_exception_keeps_its_traceback_and_the_loader_goes_on():
    batches = iter(memkit.DataLoader(Samples(datasets.raises_at_one, 3), num_workers=1))
    assert next(batches) == -1
    with pytest.raises(ZeroDivisionError, match="in raises_at_one"):
        next(batches)
    assert next(batches) == 1


def test_a_batch_that_cannot_be_pickled_is_an_error():
    with pytest.raises(Exception, match="pickle"):
        list(memkit.DataLoader(range(3), num_workers=1, collate_fn=lambda samples: (x for x in samples), timeout=60))


@pytest.mark.parametrize("workers", [0, 1])
def test_unequal_samples_name_both_shapes_and_the_field(workers):
    samples = [{"pair": Pair(torch.ones(2, size), 0)} for size in (3, 3, 4)]
    with pytest.raises(
        RuntimeError, match=r"sample\['pair'\]\.image has shape \(2, 3\) in entry 0 and \(2, 4\) in entry 2"
    ):
        list(memkit.DataLoader(samples, 3, num_workers=workers))


@pytest.mark.parametrize(("fault", "message"), [("dies", "killed|exited unexpectedly"), ("never_returns", "timed out")])
def test_a_lost_worker_is_an_error_and_the_process_can_exit(fault, message):
    run_python(f"""
        import pytest
        from tests.data import datasets

        with pytest.raises(RuntimeError, match={message!r}):
            list(memkit.DataLoader(datasets.Samples(datasets.{fault}, 4), num_workers=1, timeout=2))
    """)


def test_with_no_compiler_it_warns_once_and_is_torchs_loader(tmp_path):
    script = """
        loader = memkit.DataLoader(range(4), 2, num_workers=1)
        assert [batch.tolist() for _ in range(2) for batch in loader] == [[0, 1], [2, 3]] * 2
    """
    assert run_python(script, CXX="none", TORCH_MEMKIT_CACHE=str(tmp_path)).stderr.count("torch-memkit build") == 1


def test_under_a_limit_on_file_sizes_it_is_torchs_loader():
    run_python("""
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))
        data = torch.randn(4, 20_000)
        assert torch.equal(torch.cat(list(memkit.DataLoader(data, 2, num_workers=1))), data)
    """)
