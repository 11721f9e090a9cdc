"""How copies are ordered against each other. The clock is simulated, so no test here depends on the machine's speed."""

import re
from pathlib import Path

import pytest
import torch

import torch_memkit as memkit
from tests.checkpoint.heads import LOGITS, LOSSES, LanguageModel
from tests.checkpoint.support import Lambda, fresh
from tests.cuda.support import emulator_only
from tests.cuda_emulator.clock import RTX_4090, simulated
from tests.fitting.support import assert_same_training, train
from tests.fitting.test_moves import LAYERS, WEIGHT, layers, step
from tests.support import assert_same, run_python

pytestmark = emulator_only


@pytest.fixture(autouse=True)
def small_workspace(monkeypatch):
    monkeypatch.setattr("tests.cuda_emulator.kernels.WORKSPACE_BYTES", 512)


@pytest.mark.parametrize("limit", [None, 2 * LAYERS * WEIGHT], ids=["pinned", "with a disk"])
def test_both_directions_and_the_disk_run_at_once_and_the_host_does_not_wait_for_the_device(limit):
    plain, model = layers().cuda(), layers()
    expected = train(plain, step=step, steps=4)
    memkit.pinned.empty_cache(), memkit.pinned.set_limit(limit)
    try:
        plan = memkit.fit(model, LAYERS * WEIGHT, device="cuda")
        optimizer, results = train(model, step=step, steps=3)
        inputs = torch.ones(2, 256, device="cuda")
        torch.cuda.synchronize()
        with simulated(RTX_4090.for_model_narrower_by(8)) as timeline:
            results.append(step(model, optimizer, 3, inputs))
    finally:
        memkit.pinned.set_limit(None)
    busy = [timeline.busy(lane) for lane in ("uploads", "downloads", "disk")]
    assert (busy[2] > 0) == bool(limit) and timeline.seconds < 1.3 * max(busy)
    assert timeline.host_waits("device") == 0 and (limit or timeline.host_waits("disk") == 0)
    assert re.search(r"Copies take about [\d.e-]+ s a step.*hidden from about [\d,]+ tokens", repr(plan))
    assert_same_training(model, (optimizer, results), plain, expected)


def test_frozen_weights_are_read_from_their_file_only_at_first(tmp_path):
    def bytes_read():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    torch.save(layers().state_dict(), tmp_path / "weights.pt")
    (model := layers()).load_state_dict(memkit.load(tmp_path / "weights.pt"), assign=True)
    memkit.offload_weights(model.requires_grad_(False), 4 * WEIGHT, device="cuda")
    reads = []
    for _ in range(4):
        before, result = bytes_read(), model(torch.ones(2, 256, device="cuda"))
        torch.cuda.synchronize()
        reads.append(bytes_read() - before)
    assert reads[0] > (LAYERS - 4) * WEIGHT and reads[-1] < 4 * WEIGHT
    assert_same(result, layers().cuda()(torch.ones(2, 256, device="cuda")).detach())


def test_cold_tensors_give_their_pinned_memory_to_state_that_moves_in_every_step():
    run_python("""
        from tests.cuda_emulator.clock import RTX_4090, simulated
        from tests.fitting.test_moves import LAYERS, WEIGHT, layers

        memkit.pinned.set_limit(3 * LAYERS * WEIGHT)  # Half of it is for what has left the device.
        cold, hot = torch.nn.ModuleList([layers(), layers()]), layers()
        memkit.fit(model := torch.nn.ModuleList([cold, hot]).requires_grad_(False), 8 * WEIGHT, device="cuda")
        on_disk = []
        for _ in range(10):
            torch.cuda.synchronize()
            with simulated(RTX_4090) as timeline:
                for weight in hot.parameters():
                    weight.neg_().sum()
                torch.cuda.synchronize()
            on_disk.append(timeline.nbytes("disk"))
        assert on_disk[1] > LAYERS * WEIGHT / 2 and on_disk[-1] == 0, on_disk
        for each in (*cold, hot):
            assert all(torch.equal(a.cpu(), b) for a, b in zip(each.parameters(), layers().parameters()))
    """)


@pytest.mark.parametrize("reads", [1, 12], ids=["computed again", "stored after all"])
def test_a_shallow_head_runs_again_so_that_its_logits_need_not_cross_the_link(reads):
    def results(budget):
        model = fresh(lambda: LanguageModel(LOSSES["shifted"], bias=True).cuda())
        model.head.requires_grad_(False)
        if budget:
            memkit.auto_checkpoint(model, budget)
        model()[0].backward()
        with simulated(RTX_4090) as timeline:
            loss, logits = model()
            loss.backward()
        model.head.weight.zero_(), model.head.bias.zero_()
        sums = [logits.detach().sum(-1) for _ in range(reads)]
        return timeline.nbytes("uploads") + timeline.nbytes("downloads"), loss, model.table.weight.grad, *sums, logits

    (moved, *actual), (_, *expected) = results(LOGITS * 9 // 10), results(None)
    assert 0 < moved < LOGITS / 2
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same(ours, theirs)


def test_a_large_tensor_on_the_host_costs_a_pass_none_of_what_it_keeps():
    def kernels_of_a_step(nbytes):
        def allocate(x):
            torch.empty(nbytes, dtype=torch.uint8)
            return x

        parts = (part for _ in range(16) for part in (torch.nn.Linear(64, 64), torch.nn.GELU()))
        memkit.auto_checkpoint(model := torch.nn.Sequential(*parts, Lambda(allocate)).cuda(), "4MiB")
        for _ in range(3):
            with simulated(RTX_4090) as timeline:
                model(torch.ones(1024, 64, device="cuda")).sum().backward()
        return sum(span.lane == "kernels" for span in timeline.spans)

    with memkit.track():  # So that the host's allocations are heard of.
        assert kernels_of_a_step(1 << 28) == kernels_of_a_step(1)


def test_the_pinned_share_holds_where_the_driver_refuses_to_register(monkeypatch):
    monkeypatch.setenv("CUDA_EMULATOR_NO_REGISTER", "1")
    run_python("""
        import torch, torch_memkit as memkit
        from tests.cuda.support import workspace
        from tests.fitting.test_moves import layers, step, train
        from tests.support import MiB

        memkit.pinned.set_limit("16MiB")
        memkit.fit(model := layers(), workspace() + 4 * MiB, device="cuda")
        train(model, step=step, steps=2)
        assert torch.cuda.host_memory_stats()["allocated_bytes.current"] < 16 * MiB
    """)
