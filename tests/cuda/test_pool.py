import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_memkit as memkit
from tests.cuda.support import active_blocks, emulator_only, holds, locked_bytes, on_device, racing, stalled
from tests.cuda_emulator.controls import count
from tests.support import MiB, run_python


def pinned(value, count=1024):
    return memkit.empty(count, pin_memory=True).fill_(value)


def pinned_bytes(size):
    return memkit.empty(int(size), dtype=torch.uint8, pin_memory=True)


def test_a_large_tensor_locks_about_its_own_size():
    before = locked_bytes()
    tensor = pinned_bytes(129.5 * MiB)
    assert tensor.is_pinned() and locked_bytes() - before == 129.5 * MiB
    del tensor
    assert locked_bytes() - before == 129.5 * MiB
    memkit.pinned.empty_cache()
    assert locked_bytes() == before


@pytest.mark.parametrize(
    "alias", [lambda t: t, lambda t: t[100:200], lambda t: torch.from_numpy(t.numpy()[100:200])], ids=list("wsn")
)
def test_a_dropped_block_is_not_reused_until_its_copy_has_finished(alias):
    source = pinned(1)
    address = source.data_ptr()
    with stalled(torch.cuda.Stream()) as stream, torch.cuda.stream(stream):
        copy = alias(source).to("cuda", non_blocking=True)
        del source
        pinned(2)
    assert holds(copy, 1)
    assert pinned(3).data_ptr() == address


def test_the_race_is_real_when_a_block_is_written_during_its_copy():
    source = pinned(1)
    with racing(), stalled(torch.cuda.Stream()) as stream, torch.cuda.stream(stream):
        copy = source.to("cuda", non_blocking=True)
        source.fill_(2)
    assert holds(copy, 2)


def test_a_block_waits_for_every_stream_that_copies_it():
    source, quick = pinned(1), torch.cuda.Stream()
    with stalled(torch.cuda.Stream()) as slow:
        copies = []
        for stream in (slow, quick):
            with torch.cuda.stream(stream):
                copies.append(source.to("cuda", non_blocking=True))
        del source
        quick.synchronize()
        pinned(2)
    assert all(holds(copy, 1) for copy in copies)


def test_a_stuck_stream_holds_back_only_its_own_blocks():
    other, addresses = torch.cuda.Stream(), set()
    with stalled(torch.cuda.Stream()) as stuck:
        for stream in [stuck] + [other] * 10:
            source = pinned(1)
            addresses.add(source.data_ptr())
            with torch.cuda.stream(stream):
                source.to("cuda", non_blocking=True)
            del source
            other.synchronize()
    assert len(addresses) == 2


def test_install_serves_torchs_own_allocations_until_uninstall():
    device_tensor, before = on_device(1), active_blocks()

    def torchs_ways():
        loader = torch.utils.data.DataLoader(torch.ones(2), 2, num_workers=1, pin_memory=True)
        return [
            torch.empty(9, pin_memory=True),
            torch.ones(9).pin_memory(),
            device_tensor.to("cpu", non_blocking=True),
            *loader,
        ]

    memkit.pinned.install()
    served = torchs_ways()
    assert active_blocks() == before + 4
    memkit.pinned.uninstall()
    served += torchs_ways()
    assert active_blocks() == before + 4 and all(tensor.is_pinned() for tensor in served)


def test_torchs_own_blocks_are_still_protected_behind_the_wrapper():
    pinned(0)
    source = torch.ones(1024).pin_memory()
    with stalled(torch.cuda.Stream()) as stream, torch.cuda.stream(stream):
        copy = source.to("cuda", non_blocking=True)
        del source
        torch.zeros(1024).pin_memory()
    assert holds(copy, 1)


def test_stats_have_torchs_keys():
    torch.ones(1).pin_memory()
    assert set(memkit.pinned.stats()) == set(torch.cuda.host_memory_stats())


def test_at_the_limit_the_cache_goes_first_and_then_the_error_has_the_numbers():
    memkit.pinned.set_limit("100 MiB")
    pinned_bytes(70 * MiB)
    kept, copied = pinned_bytes(80 * MiB), pinned_bytes(20 * MiB)
    with stalled(torch.cuda.Stream()) as stream, torch.cuda.stream(stream):
        copied.to("cuda", non_blocking=True)
        del copied
        with pytest.raises(torch.OutOfMemoryError) as error:
            pinned_bytes(10 * MiB)
    assert str(error.value) == (
        "cannot pin 10 MiB: 100 MiB of the 100 MiB limit is in use, 20 MiB of it by unfinished copies, and 0 bytes "
        "more lie in gaps that are too small. Drop pinned tensors or raise memkit.pinned.set_limit()."
    )
    torch.cuda.synchronize()
    assert pinned_bytes(10 * MiB).is_pinned() and kept.is_pinned()
    with pytest.raises(torch.OutOfMemoryError, match="100 MiB limit"):
        memkit.pinned.reserve("1GiB")


def test_item_survives_a_full_pool():
    memkit.pinned.install()
    memkit.pinned.set_limit(0)
    assert torch.tensor(7).cuda().item() == 7


def test_after_reserve_allocations_call_no_driver():
    memkit.pinned.reserve("100MiB")
    before = memkit.pinned.stats()["num_host_alloc"]
    tensors = [pinned_bytes(size) for size in (100, MiB, 70 * MiB, 20 * MiB)]
    assert memkit.pinned.stats()["num_host_alloc"] == before and tensors[-1].is_pinned()


def test_threads_share_the_pool():
    def upload_many(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [pinned(value, 1000 * size).to("cuda", non_blocking=True) for size in range(1, 60)]

    with ThreadPoolExecutor(4) as threads:
        for value, copies in enumerate(threads.map(upload_many, range(4))):
            assert all(holds(copy, value) for copy in copies)
    assert active_blocks() == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_drop_what_it_inherited():
    tensors = [pinned(1), memkit.pin_(torch.ones(1024))]
    copies = [tensor.to("cuda", non_blocking=True) for tensor in tensors]
    if (child := os.fork()) == 0:
        try:
            tensors.clear()
            memkit.pinned.empty_cache()
            os._exit(int(memkit.empty(1024, pin_memory=True).fill_(2).sum() != 2048))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert all(tensor.is_pinned() for tensor in tensors) and all(holds(tensor, 1) for tensor in tensors + copies)


def test_pinning_during_graph_capture_succeeds_and_replays_see_their_blocks():
    earlier, dropped, targets = [pinned(1)], [pinned(0)], [on_device(0), on_device(0)]
    dropped[0].to("cuda", non_blocking=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dropped.clear()
        targets[0].copy_(earlier.pop(), non_blocking=True)
        targets[1].copy_(memkit.pin(torch.full((1024,), 2.0)), non_blocking=True)
    overwriting = [pinned(9) for _ in range(4)]
    graph.replay()
    assert holds(targets[0], 1) and holds(targets[1], 2)
    del graph, overwriting
    assert active_blocks() == 0


def test_a_capture_that_fails_does_not_hold_the_pool_up():
    run_python("""
        import pytest

        kept, graph = memkit.pin(torch.ones(9)), torch.cuda.CUDAGraph()
        with pytest.raises(RuntimeError), torch.cuda.stream(torch.cuda.Stream()), torch.cuda.graph(graph):
            torch.cuda.current_stream().synchronize()
        del kept
        assert memkit.pinned.stats()["active_requests.current"] == 0
    """)


def test_the_first_use_of_the_pool_may_fall_inside_a_capture():
    run_python("""
        from tests.cuda.support import holds, on_device

        target, graph = on_device(0), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            target.copy_(memkit.pin(torch.ones(1024)), non_blocking=True)
        graph.replay()
        assert holds(target, 1)
        kept = memkit.pin(torch.ones(1))
        assert memkit.pinned.stats()["active_requests.current"] == 1
    """)


@emulator_only
def test_when_the_driver_refuses_torchs_allocator_serves_and_no_error_lingers(monkeypatch):
    monkeypatch.setenv("CUDA_EMULATOR_NO_REGISTER", "1")
    before = count("registrations")
    assert pinned(1).is_pinned() and locked_bytes() == 0 and count("registrations") == before
    with pytest.raises(RuntimeError, match="refused to lock 4096 bytes"):
        memkit.pin_(torch.ones(1024))
    with pytest.warns(UserWarning, match="nothing was reserved"):
        memkit.pinned.reserve("1MiB")
    torch.cuda._sleep(1)  # A launch reports any error that was left behind.


@emulator_only
def test_a_rank_on_gpu_3_opens_no_context_on_gpu_0():
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from tests.cuda_emulator.controls import count

        torch.cuda.set_device(3)
        with ThreadPoolExecutor(1) as on_device_0:
            tensors = on_device_0.submit(lambda: [memkit.pin(torch.ones(9)), memkit.pin_(torch.ones(9))]).result()
            tensors[0].to("cuda", non_blocking=True)
            on_device_0.submit(tensors.clear).result()
            on_device_0.submit(memkit.pinned.empty_cache).result()

            with memkit.lazy_alloc():
                model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
            memkit.offload_weights(model, 40_000, device="cuda:3")

            def bounded():
                x, side = torch.ones(64, device="cuda:3"), torch.cuda.Stream(3)
                side.wait_stream(torch.cuda.default_stream(3))
                with memkit.stream_safe(0):
                    memkit.record_stream(x, side)
                    del x
                    torch.ones(1).neg()

            for _ in range(3):
                model(torch.ones(64, device="cuda:3"))
            on_device_0.submit(bounded).result()
        assert count("contexts") == 1 << 3, count("contexts")
    """
    run_python(script, CUDA_EMULATOR_DEVICES="4")


def test_the_interpreter_exits_cleanly_with_copies_in_flight():
    run_python("""
        import numpy

        memkit.pinned.install()
        torch.cuda._sleep(300_000_000)
        kept = [memkit.pin(torch.ones(9)), torch.ones(9).pin_memory(), memkit.pin_(torch.from_numpy(numpy.ones(9)))]
        copies = [tensor.to("cuda", non_blocking=True) for tensor in kept]
        memkit.pin_(torch.from_numpy(numpy.ones(9)))
    """)
