"""Operators that are larger than the budget, on a GPU."""

import pytest
import torch

import torch_memkit as memkit
from tests.budgeting.splits import BUDGET, RULES, tiled_operators
from tests.cuda.support import emulator_only
from tests.cuda_emulator import controls
from tests.support import assert_same, run_python


@pytest.mark.parametrize("calls", RULES, ids=lambda calls: calls.__name__)
def test_a_rule_keeps_the_bits_of_the_whole(calls):
    """Which splits are exact is up to the card. Its gradients repeat only with deterministic algorithms."""
    torch.use_deterministic_algorithms(not controls.ACTIVE, warn_only=True)
    try:
        assert tiled_operators(calls, 0, "cuda") | tiled_operators(calls, 1, "cuda") | tiled_operators(calls, 3, "cuda")
    finally:
        torch.use_deterministic_algorithms(False)


@emulator_only
@pytest.mark.parametrize(("rows", "depends_on_shape"), [(3072, False), (3104, True)])
def test_a_product_whose_bits_depend_on_its_shape_runs_whole(rows, depends_on_shape, monkeypatch):
    monkeypatch.setattr(controls, "fewest_rows_of_an_uncut_sum", rows * depends_on_shape)
    a, b = torch.randn(rows, 256), torch.randn(256, 32)
    expected = a.cuda() @ b.cuda()
    assert torch.equal(a[:1024].cuda() @ b.cuda(), expected[:1024]) != depends_on_shape
    with memkit.budget(BUDGET) as handle:
        assert_same(a.cuda() @ b.cuda(), expected)
    assert ("Ran in tiles: aten::mm" in str(handle)) != depends_on_shape
    assert ("aten::mm" in str(handle).partition("slow")[2]) == depends_on_shape


def test_tiles_of_several_runs_pass_through_a_file_when_nothing_can_be_pinned():
    run_python(f"""
        from torch_memkit.streams import _transfer
        _transfer.share_for_offloading = lambda: 0
        def program():
            parts = [torch.linspace(0, index, 1 << 16).view(64, -1).cuda() for index in range(16)]
            return torch.cat(parts, 1).add_(1).softmax(0).amax(0)
        expected = program()
        with memkit.budget({BUDGET}) as handle:
            assert torch.equal(program(), expected)
        assert "aten::_softmax" in str(handle) and "slow" not in str(handle), handle
        assert handle.peak_bytes <= {BUDGET} and "wrote 0 B" not in str(handle), handle
    """)
