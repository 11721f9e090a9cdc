"""Schedules whose simulated time can be worked out by hand."""

import json
import os
import threading

import pytest
import torch

from tests.cuda.support import emulator_only
from tests.cuda_emulator.clock import Card, simulated

pytestmark = emulator_only

N = 1000
# A copy of N bytes takes a second, and so does a product of two 100 × 100 matrices in single precision.
CARD = Card(4e6, 2e6, memory=1e12, link=N, disk_read=N / 2, disk_write=N / 4, launch=0, wait=0)


@pytest.fixture
def work():
    class Work:
        up, down = torch.cuda.Stream(), torch.cuda.Stream()
        hosts = tuple(torch.zeros(N, dtype=torch.uint8).pin_memory() for _ in range(3))
        devices = tuple(torch.zeros(N, dtype=torch.uint8, device="cuda") for _ in range(3))
        matrix = torch.ones(100, 100, device="cuda")

        def upload(self, index, stream=up):
            with torch.cuda.stream(stream):
                self.devices[index].copy_(self.hosts[index], non_blocking=True)

        def download(self, index):
            with torch.cuda.stream(self.down):
                self.hosts[index].copy_(self.devices[index], non_blocking=True)

        def multiply(self):
            return self.matrix @ self.matrix

    torch.cuda.synchronize()
    yield Work()
    torch.cuda.synchronize()


def test_the_three_engines_run_at_once_and_each_does_one_thing_at_a_time(work):
    with simulated(CARD) as apart:
        work.upload(0), work.download(1), work.multiply()
    with simulated(CARD) as shared:
        work.upload(0), work.upload(2, torch.cuda.Stream())
    assert (apart.seconds, shared.seconds) == pytest.approx((1, 2))
    assert (shared.nbytes("uploads"), apart.busy("kernels")) == pytest.approx((2 * N, 1))


def test_a_pipeline_of_three_stages_takes_two_more_beats_than_it_has_items(work):
    with simulated(CARD) as timeline:
        for index in range(3):
            work.upload(index)
            torch.cuda.current_stream().wait_stream(work.up)
            work.multiply()
            work.down.wait_stream(torch.cuda.current_stream())
            work.download(index)
    assert timeline.seconds == pytest.approx(5) and timeline.host_waits("device") == 0


def test_a_kernel_takes_its_bytes_if_they_are_slower_and_half_precision_is_quicker(work):
    half = work.matrix.half()
    with simulated(CARD._replace(memory=40_000)) as by_bytes:
        work.matrix + work.matrix
    with simulated(CARD) as by_flops:
        half @ half
    assert (by_bytes.seconds, by_flops.seconds) == pytest.approx((3, 0.5))


def test_launches_and_waits_hold_the_host_up(work):
    with simulated(CARD._replace(launch=0.25, wait=0.5)) as timeline:
        work.upload(0)
        work.up.synchronize()
        work.multiply()
    assert timeline.seconds == pytest.approx(0.25 + 1 + 0.5 + 0.25 + 1) and timeline.host_waits("device") == 1


def test_a_thread_that_reads_runs_beside_the_kernels_and_its_upload_comes_after_it(work, tmp_path):
    with (tmp_path / "file").open("wb+") as file, simulated(CARD) as timeline:

        def through_the_disk():
            os.pwrite(file.fileno(), bytes(N), 0), os.pread(file.fileno(), N, 0)
            work.upload(0)
            arrival.record(work.up)

        arrival = torch.cuda.Event()
        work.multiply()
        thread = threading.Thread(target=through_the_disk)
        thread.start(), thread.join()
        arrival.wait()
        work.multiply()
    assert timeline.seconds == pytest.approx(4 + 2 + 1 + 1) and timeline.host_waits("disk") == 1


def test_the_timeline_is_in_the_trace_event_format(work, tmp_path):
    with simulated(CARD) as timeline:
        work.upload(0), work.upload(1)
    timeline.save(tmp_path / "step.json")
    events = [event for event in json.loads((tmp_path / "step.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert [(round(event["ts"]), round(event["dur"])) for event in events] == [(0, 10**6), (10**6, 10**6)]
