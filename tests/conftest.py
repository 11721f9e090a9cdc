import os

import pytest
import torch

from torch_memkit import _native
from torch_memkit._native import proofs

# No test may depend on what an earlier run has proved.
os.environ[proofs.FOLDER_VARIABLE] = ""


@pytest.fixture(scope="session", autouse=True)
def built_extension():
    """So that no test's time limit or captured output includes the compiler."""
    _native.extension()


@pytest.fixture
def one_thread():
    """Kernels' workspace and arithmetic change with the number of threads, so budgets would depend on the machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
