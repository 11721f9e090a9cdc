import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """Kernel workspace grows with the number of threads, so budgets would otherwise depend on the machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
