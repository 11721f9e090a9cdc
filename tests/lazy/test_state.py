"""A result depends only on what was true when its line ran."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_memkit as memkit
from tests.support import assert_same, both_ways, run_python


@contextlib.contextmanager
def setting(setter, value, old):
    setter(value)
    try:
        yield
    finally:
        setter(old)


CONDITIONS = {
    "default_dtype": lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "threads": lambda: setting(torch.set_num_threads, 3, torch.get_num_threads()),
    "flush_denormal": lambda: setting(torch.set_flush_denormal, True, False),
    "deterministic": lambda: setting(torch.use_deterministic_algorithms, True, False),
    "autocast": lambda: torch.autocast("cpu"),
    "inference_mode": torch.inference_mode,
    "no_grad": torch.no_grad,
}


def sensitive_tensors():
    return [
        torch.arange(0, 1, 0.1),
        torch.linspace(0, 7, 100_003),
        torch.arange(9) / 7,
        torch.arange(2**24, 2**24 + 9) > 2**24 + 0.5,
        torch.rand(100_003).pow(1.7).sigmoid(),
        torch.ones(9) * 1e-30 * 1e-10,
        torch.cat([torch.randn(20).bfloat16(), torch.randn(20)]),
        torch.nn.init.orthogonal_(torch.empty(200, 200)),
    ]


@pytest.mark.parametrize("when", ["made", "touched"])
@pytest.mark.parametrize("name", CONDITIONS)
def test_conditions_at_first_touch_change_nothing(name, when):
    with CONDITIONS[name]() if when == "made" else contextlib.nullcontext():
        lazy, eager = both_ways(sensitive_tensors)
    with CONDITIONS[name]() if when == "touched" else contextlib.nullcontext():
        threads = torch.get_num_threads()
        memkit.materialize(lazy)
        assert torch.get_num_threads() == threads
    for ours, theirs in zip(lazy, eager, strict=True):
        assert_same(ours, theirs)
        assert ours.is_inference() == theirs.is_inference()


def test_deterministic_mode_fills_empty_tensors():
    with CONDITIONS["deterministic"]():
        assert_same(*both_ways(lambda: torch.empty(5)))


def test_a_source_that_changes_later_changes_nothing():
    real = torch.ones(40)
    with memkit.lazy_alloc():
        source = torch.ones(40)
        results = [source * 2, torch.ones(40) + real, torch.zeros(40).add_(real[0]).add_(source)]
        source.mul_(5)
    source.numpy()[:] = 9
    real.numpy()[:] = 9
    for result in results:
        assert memkit.is_lazy(result)
        assert_same(result, torch.full((40,), 2.0))


def test_touching_leaves_the_generator_alone():
    with memkit.lazy_alloc():
        tensors = [torch.randn(100), torch.randn(3), torch.randint(9, (9,))]
    state = torch.get_rng_state()
    memkit.materialize(tensors)
    assert torch.equal(torch.get_rng_state(), state)


def test_contexts_nest_and_end_after_an_exception():
    with pytest.raises(KeyError), memkit.lazy_alloc():
        with memkit.lazy_alloc():
            pass
        assert memkit.is_lazy(torch.ones(3))
        raise KeyError
    assert not memkit.is_lazy(torch.ones(3))


def test_the_context_is_local_to_its_thread():
    with memkit.lazy_alloc(), ThreadPoolExecutor(1) as pool:
        assert not memkit.is_lazy(pool.submit(torch.ones, 3).result())


def test_racing_first_touches_agree():
    lazy, eager = both_ways(lambda: [torch.randn(200_000) for _ in range(20)])
    readers = [lambda t: t.numpy().sum(), lambda t: t.clone().numpy().sum(), lambda t: t[:].data.numpy().sum()] * 2
    start = threading.Barrier(len(readers))

    def read_all(reader):
        return [(start.wait(), reader(tensor), tensor.data_ptr())[1:] for tensor in lazy]

    with ThreadPoolExecutor(len(readers)) as pool:
        seen = list(pool.map(read_all, readers))
    expected = [(theirs.numpy().sum(), ours.data_ptr()) for ours, theirs in zip(lazy, eager, strict=True)]
    assert seen == [expected] * len(readers)


@pytest.mark.parametrize("step", [lambda t: t.add_(1), lambda t: t + 1, lambda t: (t + t) / 2], ids=list("abc"))
def test_a_long_history_overflows_no_stack(step):
    def make():
        tensor = torch.randn(20)
        for _ in range(20_000):
            tensor = step(tensor)
        return tensor

    def read_one_and_drop_one():
        lazy, eager = both_ways(make)
        assert memkit.is_lazy(lazy)
        assert_same(lazy, eager)
        with memkit.lazy_alloc():
            make()

    with setting(threading.stack_size, 512 << 10, 0), ThreadPoolExecutor(1) as pool:
        pool.submit(read_one_and_drop_one).result()


def test_reading_after_every_step_does_not_replay_the_history():
    def make():
        tensor = torch.ones(20)
        for _ in range(300):
            tensor = tensor.sin()
            tensor[0].item()
        return tensor

    with torch.profiler.profile() as profile:
        lazy, eager = both_ways(make)
    assert sum(event.name == "aten::sin" for event in profile.events()) < 10 * 300
    assert_same(lazy, eager)


@pytest.mark.real_memory
def test_recipes_are_released_once_used():
    run_python("""
        from benchmarks.measure import resident_bytes

        def make():
            with memkit.lazy_alloc():
                tensor = torch.empty(16)
                for _ in range(3000):
                    tensor.add_(torch.randn(16))
            return memkit.materialize(tensor)

        kept = [make()]
        before = resident_bytes()
        kept += [make() for _ in range(10)]
        assert resident_bytes() - before < 20 << 20  # Each recipe holds more than 10 MiB.
    """)
