"""The pool of budgets on a GPU. `test_pool.py` is about the pool of pinned memory."""

import io

import pytest
import safetensors.torch
import torch

import torch_memkit as memkit
from tests.cuda.support import workspace
from tests.pool.programs import check
from tests.pool.support import BUDGET, network, rows
from tests.support import MiB, assert_same

pytestmark = pytest.mark.filterwarnings("error:fit goes over")


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_programs_keep_their_budgets_and_plain_torchs_bits(first, monkeypatch):
    monkeypatch.setenv("TORCH_MEMKIT_AUDIT", "1")
    for seed in range(first, first + 10):
        check(seed, "cuda", workspace())


@pytest.mark.parametrize("save", [lambda state: torch.save(state, io.BytesIO()), safetensors.torch.save])
def test_saving_keeps_to_the_budget_and_to_the_pinned_share(save):
    memkit.pinned.set_limit(2 * MiB)
    memkit.fit(model := network(64), BUDGET, device="cuda")
    model(rows().cuda()).sum().backward()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    save(state := model.state_dict())
    assert torch.cuda.max_memory_allocated() - before <= BUDGET
    assert memkit.pinned.stats()["active_bytes.current"] <= 1.5 * MiB
    assert_same(state["63.0.weight"].cpu(), network(64)[63][0].weight.detach())


def test_a_result_that_another_stream_reads_keeps_its_memory_until_then():
    memkit.fit(model := network(), BUDGET, device="cuda")
    with torch.no_grad():
        expected, output, side = network().cuda()(rows().cuda()) * 2, model(rows().cuda()), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(1_000_000)
            doubled = output * 2
        output.record_stream(side)
        del output
        model(rows().cuda() + 1)
        torch.cuda.current_stream().wait_stream(side)
        assert_same(doubled, expected)
