"""Builds the C++ tests of csrc/core, with no torch headers in reach, and runs them under the sanitizers."""

import platform
import subprocess

import pytest

from tests.support import ROOT
from torch_memkit._native import build

pytestmark = pytest.mark.slow


def compiled(unit, sanitizers, folder, *others):
    flags = ["-std=c++20", "-O1", "-g", "-pthread", "-Wall", "-Werror", "-fno-sanitize-recover=all"]
    files = [
        ROOT / "tests/core" / f"{unit}_test.cpp",
        *(ROOT / "csrc/core" / f"{name}.cpp" for name in (unit, *others)),
    ]
    program = folder / unit
    command = [*build.compiler(), *flags, f"-fsanitize={sanitizers}", f"-I{ROOT / 'csrc'}", *files, "-o", program]
    subprocess.run(command, check=True)
    # The sanitizers of older compilers cannot cope with the address randomization of newer kernels.
    return ["setarch", platform.machine(), "--addr-no-randomize", program]


@pytest.mark.parametrize("unit", ["arena", "chain", "min_cut", "mt19937"])
def test_pure_algorithms_match_their_oracles(unit, tmp_path):
    subprocess.run(compiled(unit, "address,undefined", tmp_path), check=True)


def test_a_scratch_file_keeps_its_bytes_and_stays_near_what_is_live(tmp_path):
    subprocess.run(compiled("scratch_file", "address,undefined", tmp_path, "forks", "dirty_pages"), check=True)


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_pool_keeps_its_contract_and_a_planted_bug_is_caught(sanitizers, tmp_path):
    command = compiled("block_pool", sanitizers, tmp_path)
    subprocess.run(command, check=True)
    assert subprocess.run([*command, "fences-pass-early"], capture_output=True).returncode != 0
