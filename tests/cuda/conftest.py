import gc
import os

import pytest
import torch

import torch_memkit as memkit
from tests.cuda_emulator.controls import take_races


@pytest.fixture(autouse=True)
def clean_device():
    if not torch.cuda.is_available():
        reason = "no CUDA device. Run: python -m tests.cuda_emulator -m pytest tests/cuda"
        (pytest.fail if os.environ.get("MEMKIT_REQUIRE_CUDA") else pytest.skip)(reason)
    torch.cuda.init()
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    memkit.pinned.empty_cache()
    yield
    memkit.pinned.uninstall()
    memkit.pinned.set_limit(None)
    torch.cuda.synchronize()
    assert take_races() == []
