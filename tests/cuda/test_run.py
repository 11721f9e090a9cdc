"""The budget of a process, on a GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

import torch_memkit as memkit
from tests.budgeting.programs import BUDGET, OVERSIZED, PROGRAMS
from tests.budgeting.support import check
from tests.cuda.support import emulator_only, workspace
from tests.pool.support import WEIGHT, network
from tests.support import ROOT, assert_same_module, run_python


@pytest.mark.parametrize("program", PROGRAMS + OVERSIZED, ids=lambda program: program.__name__)
def test_a_program_keeps_to_the_budget_and_to_plain_torchs_bits(program, monkeypatch):
    monkeypatch.setenv("TORCH_MEMKIT_AUDIT", "1")
    check(program, "cuda", workspace())


def test_a_model_from_before_the_budget_moves_to_a_card_that_it_does_not_fit():
    model, before = network(64), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with memkit.budget(BUDGET):
        assert model.to("cuda")[0][0].weight.is_cuda
        assert not memkit.is_lazy(torch.ones(WEIGHT))  # The host has no budget.
        assert torch.cuda.max_memory_allocated() - before <= BUDGET
        assert_same_module(model.cpu(), network(64))


def test_it_starts_no_cuda_before_the_program_does():
    run_python("""
        handle = memkit.budget("1MiB")
        torch.nn.Linear(512, 512)(torch.ones(512, 512))
        assert not torch.cuda.is_initialized() and handle.peak_bytes == 0
        tensors = [torch.ones(1 << 16, device="cuda") for _ in range(16)]
        assert handle.moved_bytes > 0
    """)


@emulator_only
def test_with_no_size_a_program_finishes_on_a_card_that_is_too_small(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch\n"
        "tensors = [torch.full((1 << 20,), float(index), device='cuda') for index in range(40)]\n"
        "print(torch.cat(tensors)[:: 1 << 20].sum().item())"
    )
    small = {"env": {**os.environ, "CUDA_EMULATOR_DEVICE_MB": "96"}, "capture_output": True, "text": True, "cwd": ROOT}
    assert "OutOfMemoryError" in subprocess.run([sys.executable, tmp_path / "job.py"], **small).stderr
    result = subprocess.run([sys.executable, "-m", "torch_memkit", "run", tmp_path / "job.py"], **small)
    assert result.returncode == 0 and json.loads(result.stdout) == sum(range(40)), result.stderr
