import contextlib
import threading

import pytest
import torch

import torch_memkit as memkit
from tests.cuda_emulator import controls
from torch_memkit._compat import cublas

emulator_only = pytest.mark.skipif(not controls.ACTIVE, reason="reads or sets the emulated driver's state")


def workspace():
    """What cuBLAS takes in each product, and a budget must hold. Nothing, if this torch keeps its workspaces."""
    return cublas.bytes_of_each_product(torch.device("cuda"))


def share_of(peak, share):
    """A budget for that share of the tensors in a plain pass's peak."""
    outside = workspace() if peak > workspace() else 0
    return int((peak - outside) * share) + outside


@contextlib.contextmanager
def racing(expected=True):
    """Around a race that is meant. The emulator's check must find it."""
    yield
    torch.cuda.synchronize()
    assert not controls.ACTIVE or bool(controls.take_races()) == expected


@contextlib.contextmanager
def stalled(stream):
    """Hold `stream` back for the block, and fail if the host waits for it. Queue only copies on it."""
    with contextlib.ExitStack() as stall:
        if controls.ACTIVE:
            stall.enter_context(controls.held(stream))
            release_a_waiting_host = threading.Timer(20, stall.close)
            release_a_waiting_host.start()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1 if controls.ACTIVE else 4_000_000_000)
        end_of_stall = stream.record_event()
        try:
            yield stream
        finally:
            if controls.ACTIVE:
                release_a_waiting_host.cancel()
        assert not end_of_stall.query(), "the host waited for the stalled stream"


def delay(stream):
    """Stall `stream` for a fraction of a second, for tests in which the host is meant to wait."""
    with torch.cuda.stream(stream):
        torch.cuda._sleep(300_000_000)
    return stream


def on_device(value, count=1024):
    tensor = torch.full((count,), float(value)).cuda()
    torch.cuda.current_stream().synchronize()
    return tensor


def holds(tensor, value):
    torch.cuda.synchronize()
    return bool((tensor.cpu() == value).all())


def locked_bytes():
    return memkit.pinned.stats()["allocated_bytes.current"]


def active_blocks():
    return memkit.pinned.stats()["active_requests.current"]
