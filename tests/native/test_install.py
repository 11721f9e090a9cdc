"""Installing beside an existing torch, and running outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

from benchmarks import start
from tests.support import ROOT

pytestmark = pytest.mark.slow

PROGRAM = """
import os, sys, torch, torch_memkit as memkit
with memkit.lazy_alloc():
    tensor = torch.ones(9)
assert memkit.is_lazy(tensor) and tensor.sum() == 9 and memkit.__file__.startswith(sys.prefix)
print(os.path.realpath(torch.__file__))
"""


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "repository"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist", "build"))
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


def install(requirement, folder):
    """Into a new environment that sees this one's torch. Returns its bin folder."""
    venv.create(folder)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    existing = folder / "existing"
    existing.mkdir()
    for entry in Path(torch.__file__).parent.parent.iterdir():
        if "memkit" not in entry.name:
            (existing / entry.name).symlink_to(entry)
    (packages / "existing.pth").write_text(str(existing))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install", "-q"]
    subprocess.run([*pip, requirement], check=True, env=outside())
    assert (packages / "torch_memkit" / "py.typed").exists() and not (packages / "torch").exists()
    return folder / "bin"


def outside(**changes):
    """With no constraints from this machine's settings, which could ask for another torch."""
    return (
        {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        | {"PIP_CONSTRAINT": os.devnull}
        | changes
    )


def test_a_wheel_carries_all_that_a_build_reads(repository, tmp_path):
    """The cache's key covers every source, so with no compiler only an exact copy of them finds the built extension."""
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, repository], check=True)
    [wheel] = tmp_path.glob("torch_memkit-*-py3-none-any.whl")
    shutil.rmtree(repository)
    python = install(wheel, tmp_path / "environment") / "python"
    output = subprocess.check_output([python, "-c", PROGRAM], cwd=tmp_path, env=outside(CXX="false"), text=True)
    assert output.strip() == os.path.realpath(torch.__file__)


def test_a_git_url_installs_the_command(repository, tmp_path):
    command = install(f"git+{repository.as_uri()}", tmp_path / "environment") / "torch-memkit"
    report = subprocess.check_output([command, "doctor"], cwd=tmp_path, env=outside(), text=True)
    assert "ok  lazy tensors" in report


@pytest.mark.slow
def test_a_wheel_with_a_build_starts_with_no_compiler_and_only_on_its_own_torch(tmp_path):
    pytest.importorskip("auditwheel")
    start.install_wheel(tmp_path)
    assert "manylinux" in next((tmp_path / "dist").glob("*.whl")).name
    assert "of 16.0 MiB" in start.run_without_compiler(
        tmp_path, *["-m", "torch_memkit", "run", "--budget=16MiB", "script.py"]
    )
    asking = "import torch; {}; from torch_memkit._native import build; print(build.build())"
    assert str(tmp_path / "site") in start.run_without_compiler(tmp_path, "-c", asking.format("pass"))
    for change in ("torch.version.git_version = '0' * 40", "torch.__version__ += '.custom'"):
        with pytest.raises(RuntimeError, match=r"no C\+\+ compiler"):
            start.run_without_compiler(tmp_path, "-c", asking.format(change))
