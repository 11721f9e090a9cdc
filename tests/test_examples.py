import re
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def output_of(*arguments):
    return subprocess.check_output([sys.executable, *arguments], cwd=ROOT, text=True)


def test_real_gpt2_trains_with_plain_torchs_losses():
    assert "losses bit-equal: yes" in output_of("-m", "examples.demo", "--steps=2", "--length=16")


def test_the_torchrun_example_runs():
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    output = output_of(*torchrun, "-m", "examples.fsdp2")
    assert "rank 1 holds 10.0 MiB" in output and "step 2: loss" in output


def test_the_trainer_example_uses_four_tools_and_has_plain_torchs_losses(tmp_path):
    page = tmp_path / "memory.html"
    output = output_of("-m", "examples.lora_trainer", "--steps=2", "--length=128", "--share=0.6", f"--page={page}")
    assert "losses bit-equal: yes" in output and page.exists()
    assert float(re.search(r"peak: ([\d.]+) of plain", output)[1]) <= 0.61
