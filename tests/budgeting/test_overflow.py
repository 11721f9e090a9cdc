"""Operators and tensors that are larger than the budget."""

import re

import pytest
import torch

import torch_memkit as memkit
from tests.budgeting.programs import BUDGET, OVERSIZED, large
from tests.budgeting.support import check
from tests.pool.support import within
from tests.support import assert_same, run_python


@pytest.mark.parametrize("program", OVERSIZED, ids=lambda program: program.__name__)
def test_a_program_keeps_to_the_budget_and_to_plain_torchs_bits(program):
    assert re.search("Ran in tiles: |ran on a file, which is slow: ", str(check(program)))


def test_the_summary_names_an_operator_with_no_rule_and_nothing_that_fits():
    with memkit.budget(BUDGET) as handle:
        parts = [torch.ones(BUDGET // 16) for _ in range(8)]
        assert "slow" not in str(handle)
        torch.cat(parts).flip(0)
    assert "slow: aten::flip (" in str(handle)


def test_a_small_block_goes_outside_if_a_large_operand_leaves_it_no_room():
    def counts(spare):
        return torch.arange((BUDGET - spare) // 8).remainder_(1000).bincount(minlength=15 << 10)  # They take 120 KiB.

    for spare in range(16 << 10, 256 << 10, 16 << 10):
        with memkit.budget(BUDGET) as handle:
            actual = counts(spare)
        assert handle.peak_bytes <= BUDGET, f"with {spare} bytes beside the operand"
        assert_same(actual, counts(spare))


def test_an_array_and_its_tensor_see_each_others_writes():
    with within(BUDGET), memkit.budget(BUDGET):
        array = (tensor := large("cpu").fill_(1)).numpy()
        array += 1
        tensor *= 3
        assert (array == 6).all()
        del array
        assert tensor.amin() == tensor.amax() == 6


def test_gradients_that_are_added_up_for_large_logits_stay_outside():
    def gradient():
        torch.manual_seed(0)
        model, ids = torch.nn.Sequential(torch.nn.Embedding(4096, 32), torch.nn.Linear(32, 4096)), torch.arange(512)
        logits, target = model(ids), torch.rand(512, 4096)
        loss = torch.nn.functional.kl_div((logits / 2).log_softmax(-1), target, reduction="sum")
        (loss + torch.nn.functional.cross_entropy(logits, ids)).backward()
        return model[0].weight.grad

    with memkit.budget("6MiB") as handle:  # The logits take 8.
        actual = gradient()
    assert_same(actual, gradient())
    assert handle.peak_bytes <= 6 << 20


def test_a_fitted_model_overflows_too_and_says_so_once():
    def gradient(budget):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(16, 1000), torch.nn.GELU(), torch.nn.Linear(1000, 16))
        budget and memkit.fit(model, budget)
        for _ in range(2):
            model(torch.randn(10_000, 16)).sum().backward()  # Each hidden tensor takes 38 MiB.
        return model[0].weight.grad

    with within(33 << 20), pytest.warns(UserWarning, match="ran on a file") as caught:
        actual = gradient("32MiB")
    assert len(caught) == 1
    assert_same(actual, gradient(None))


def test_it_outlives_the_budget():
    with memkit.budget(BUDGET):
        array, other = (tensor := large("cpu").fill_(1)).numpy(), large("cpu").fill_(5)
    tensor += other
    assert (array == 6).all()
    assert_same(tensor, torch.full_like(tensor, 6))


def test_after_a_fork_neither_process_sees_the_others_writes():
    run_python("""
        import os
        torch.set_num_threads(1)
        memkit.budget("256KiB")
        cell, exposed, bare = torch.ones(1 << 18), torch.ones(1 << 18), torch.UntypedStorage(1 << 20)
        array, tensors = exposed.numpy(), [cell, exposed, torch.empty(0).set_(bare).fill_(1)]
        (to_child, from_parent), (to_parent, from_child) = os.pipe(), os.pipe()
        is_child = os.fork() == 0
        if is_child:
            os.read(to_child, 1)
        assert all(tensor.amin() == tensor.amax() == 1 for tensor in tensors)
        for tensor in tensors:
            tensor += 1 + is_child
        if is_child:
            os._exit(0)
        os.write(from_parent, b"x")
        assert os.wait()[1] == 0
        del array
        assert all(tensor.amin() == tensor.amax() == 2 for tensor in tensors)
    """)


def test_a_full_disk_is_a_clear_error_and_nothing_is_lost():
    run_python("""
        import pytest, resource
        memkit.budget("256KiB")
        tensor = torch.ones(1 << 18)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
        with pytest.raises(RuntimeError, match="cannot write a temporary file"):
            (tensor + 1).sum()
        assert tensor.sum() == 1 << 18
    """)


@pytest.mark.real_memory
def test_the_process_stays_far_below_one_tensor():
    run_python("""
        from benchmarks.measure import MiB, PeakMemory
        torch.set_num_threads(1)
        with memkit.budget("32MiB"), PeakMemory() as peak:
            assert (torch.ones(128 * MiB).sin_() + 1).amin() > 1.8
        assert peak.bytes < 256 * MiB, peak.bytes / MiB  # The two take 1,024.
    """)
