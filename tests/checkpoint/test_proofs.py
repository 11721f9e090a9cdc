"""Proofs that a product may be split are kept for later processes."""

import pytest
import torch

from tests.support import run_python
from torch_memkit._native import proofs

STEP = """
    torch.set_num_threads({threads})
    head = torch.nn.Linear(64, 4096, bias=False).requires_grad_(False)
    plan = memkit.auto_checkpoint(head, "min")
    torch.nn.functional.cross_entropy(head(torch.ones(512, 64, requires_grad=True)), torch.arange(512)).backward()
    assert ("Logits: in pieces" in str(plan)) == {in_pieces}
"""


@pytest.mark.slow
def test_a_later_process_trusts_only_whole_entries_of_its_own_kind(tmp_path, monkeypatch):
    def entries_after_a_step(in_pieces=True, threads=1):
        run_python(STEP.format(threads=threads, in_pieces=in_pieces))
        return {path: path.read_text() for path in sorted(tmp_path.glob("*/*"))}

    monkeypatch.setenv(proofs.FOLDER_VARIABLE, str(tmp_path))
    entries = entries_after_a_step()
    (first, text), (second, _) = entries.items()
    first.write_text(text[:-3]), second.write_text(text.replace("same bits", "other bits"))
    assert entries_after_a_step() == entries
    first.write_text(text.replace("same bits", "other bits"))
    entries_after_a_step(in_pieces=False)
    assert len(entries_after_a_step(threads=2)) == 4


def test_what_chooses_a_kernel_chooses_the_folder(tmp_path, monkeypatch):
    cpu = torch.device("cpu")
    assert proofs.folder_for(cpu) == b""
    monkeypatch.setenv(proofs.FOLDER_VARIABLE, str(tmp_path))
    folder = proofs.folder_for(cpu)
    monkeypatch.setenv("TORCH_MEMKIT_RUN", "{}")
    assert proofs.folder_for(cpu) == folder != b""
    monkeypatch.setenv("MKL_CBWR", "COMPATIBLE")
    assert proofs.folder_for(cpu) != folder
