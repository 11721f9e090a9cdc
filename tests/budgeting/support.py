import warnings

import torch

import torch_memkit as memkit
from tests.budgeting.programs import BUDGET
from tests.pool.programs import digest, warm_up


def seen_by(program, device):
    torch.manual_seed(0)
    return [digest(tensor) for tensor in program(device)]


def check(program, device="cpu", workspace=0):
    """Plain torch is the oracle. The allocator is the judge, and must find the plain run too large."""
    warm_up(device)
    memkit.budget(BUDGET, device=device).remove()
    with memkit.track() as plain:
        expected = seen_by(program, device)
    with warnings.catch_warnings(), memkit.track() as record, memkit.budget(BUDGET, device=device) as handle:
        warnings.filterwarnings("error", "torch-memkit goes over")
        torch.ones(1, device=device)  # If nothing were made on a GPU, `track` would give the host's peak.
        actual = seen_by(program, device)
    assert actual == expected
    assert plain.peak_bytes > 2 * BUDGET and record.peak_bytes <= BUDGET + workspace
    assert handle.peak_bytes <= BUDGET and handle.moved_bytes > 0
    return handle
