import pytest


@pytest.fixture(autouse=True)
def audited_on_one_thread(one_thread, monkeypatch):
    monkeypatch.setenv("TORCH_MEMKIT_AUDIT", "1")
