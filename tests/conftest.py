import pytest

from torch_memkit import _native


@pytest.fixture(scope="session", autouse=True)
def built_extension():
    """So that no test's time limit or captured output includes the compiler."""
    _native.extension()
