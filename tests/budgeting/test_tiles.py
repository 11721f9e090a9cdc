"""Operators that are larger than the budget, and go through in tiles."""

import pytest
import torch

import torch_memkit as memkit
from tests.budgeting.splits import BUDGET, ELEMENTS, RULES, tiled_operators
from tests.pool.support import within
from tests.support import assert_same, run_python
from torch_memkit._native import proofs


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("calls", RULES, ids=lambda calls: calls.__name__)
def test_a_rule_keeps_the_bits_of_the_whole(calls, set_threads):
    tiled = set()
    for seed, threads in enumerate([1, 2, 3, 2, 1]):
        set_threads(threads)
        tiled |= tiled_operators(calls, seed)
    assert RULES[calls] <= tiled


def test_nothing_is_split_that_fits():
    with memkit.budget(BUDGET) as handle:
        parts = [torch.ones(BUDGET // 16).sin() for _ in range(8)]
        assert "tiles" not in str(handle)
        torch.cat(parts)
    assert "Ran in tiles: aten::cat (" in str(handle) and "slow" not in str(handle)


def test_what_lies_between_the_operators_of_a_chain_is_never_written():
    def chain(x):
        return ((x * 2 + 1).tanh() * x).relu().view(-1, 512).sum(-1)

    with memkit.budget(BUDGET) as handle:
        x = torch.linspace(-1, 1, ELEMENTS)
        chain(x)
        before = handle.moved_bytes
        sums = chain(x)
        moved = handle.moved_bytes - before
    assert_same(sums, chain(torch.linspace(-1, 1, ELEMENTS)))
    assert moved < 3.5 * x.nbytes  # The input comes in, and the last value leaves and comes back for the sum.


def test_small_operands_that_broadcast_to_a_large_result_go_in_tiles():
    with memkit.budget(BUDGET) as handle:
        torch.ones(2048, 1) - torch.ones(2048)
    assert "Ran in tiles: aten::sub (" in str(handle) and "slow" not in str(handle)


def test_a_write_in_tiles_reaches_aliases_and_autograd():
    with within(BUDGET), memkit.budget(BUDGET) as handle:
        weight, tensor = torch.ones((), requires_grad=True), torch.ones(ELEMENTS)
        view, loss = tensor[5:9], (weight * tensor).sum()
        tensor += 1
        assert view.tolist() == [2] * 4
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert "aten::add_" in str(handle)


def test_results_in_inference_mode_are_inference_tensors():
    with memkit.budget(BUDGET), torch.inference_mode():
        assert torch.ones(ELEMENTS).sin().add_(1).is_inference()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x @ x,
        lambda x: x.long().add_(x),
        lambda x: x[1:].add_(x[:-1]),
        lambda x: torch.cat([x, x.t()]),
        lambda x: torch.embedding(x, torch.tensor([1 << 20]).expand(4096)),
    ],
)
def test_a_wrong_call_raises_what_plain_torch_raises_and_changes_nothing(call):
    with pytest.raises((RuntimeError, IndexError)) as plain:
        call(torch.ones(1536, 512))
    with memkit.budget(BUDGET), pytest.raises(plain.type) as ours:
        call(tensor := torch.ones(1536, 512))
    assert str(ours.value) == str(plain.value)
    assert_same(tensor, torch.ones(1536, 512))


@pytest.mark.slow
def test_a_later_process_makes_no_trial_and_believes_one_that_failed(tmp_path, monkeypatch):
    def entries_after_a_run(phrase):
        run_python(f"""
            with memkit.budget({BUDGET}) as handle:
                torch.ones(1536, 512).cumsum(1)
            assert "{phrase}: aten::cumsum" in str(handle), handle
        """)
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*")}

    monkeypatch.setenv(proofs.FOLDER_VARIABLE, str(tmp_path))
    (entry,) = entries = entries_after_a_run("tiles")
    assert entries_after_a_run("tiles") == entries
    entry.write_text(entry.read_text().replace("same bits", "other bits"))
    entries_after_a_run("slow")
