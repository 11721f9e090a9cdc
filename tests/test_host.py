"""Limits as containers, Slurm and launchers state them, read from a made-up /proc and /sys."""

import os
import pathlib

import pytest
import torch

import torch_memkit as memkit
from torch_memkit import _host
from torch_memkit._native import build
from torch_memkit.pinned import _pool

GiB = 1 << 30
VERSION_2 = "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"
JOB = "/system.slice/slurmstepd.scope/job_7"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Has 64 cores, 500 GiB free, 32 GiB of swap and no limit. The result writes more of its files."""

    def write(files):
        for name, text in files.items():
            (path := tmp_path / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n" if isinstance(text, int) else text)
        _pool._free_at_first.cache_clear()

    monkeypatch.setattr(_host, "Path", lambda first, *more: pathlib.Path(tmp_path, first.lstrip("/"), *more))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    for name in (*_host._LOCAL_RANK_COUNTS, "WORLD_SIZE", "MAX_JOBS"):
        monkeypatch.delenv(name, raising=False)
    write({"/proc/meminfo": f"MemAvailable: {500 << 20} kB\nSwapFree: {32 << 20} kB\n"})
    write({"/proc/self/cgroup": f"0::{JOB}/step_0/task_0\n", "/proc/self/mountinfo": VERSION_2})
    yield write
    _pool._free_at_first.cache_clear()


def limited(group, limit, used=0, name="max"):
    return {f"/sys/fs/cgroup{group}/memory.{name}": limit, f"/sys/fs/cgroup{group}/memory.current": used}


@pytest.mark.parametrize("name", ["max", "high"])
@pytest.mark.parametrize("group", ["", "/system.slice", JOB, f"{JOB}/step_0/task_0"])
def test_the_tightest_limit_on_the_path_counts_without_the_page_cache(machine, group, name):
    machine(limited(f"{JOB}/step_0", 100 * GiB) | limited("/system.slice/other", GiB))
    machine(limited(group, 8 * GiB, 5 * GiB, name))
    assert _host.free_memory() == 3 * GiB
    machine({f"/sys/fs/cgroup{group}/memory.stat": f"anon 9\nactive_file {GiB}\ninactive_file {GiB}\n"})
    assert _host.free_memory() == _host.free_memory(with_swap=True) == 5 * GiB


@pytest.mark.parametrize(("root", "folder"), [("/", "/docker/abc/job"), ("/docker/abc", "/job"), ("/elsewhere", "")])
def test_version_1_is_read_wherever_its_tree_is_mounted(machine, root, folder):
    machine(
        {
            "/proc/self/cgroup": "5:cpu,cpuacct:/docker/abc/job\n4:memory:/docker/abc/job\n0::/\n",
            "/proc/self/mountinfo": f"31 23 0:27 {root} /groups/memory ro - cgroup cgroup rw,memory\n"
            f"32 23 0:28 {root} /groups/cpu ro - cgroup cgroup rw,cpu,cpuacct\n",
            f"/groups/memory{folder}/memory.limit_in_bytes": 4 * GiB,
            f"/groups/memory{folder}/memory.usage_in_bytes": GiB,
            f"/groups/cpu{folder}/cpu.cfs_quota_us": 250_000,
            f"/groups/cpu{folder}/cpu.cfs_period_us": 100_000,
        }
    )
    assert (_host.free_memory(), _host.usable_cores()) == (3 * GiB, 3)


def test_swap_is_neither_locked_nor_planned_on(machine):
    machine(limited(JOB, "max\n"))
    assert (_host.free_memory(with_swap=True), _pool.share_for_offloading()) == (532 * GiB, 250 * GiB)


@pytest.mark.parametrize(
    ("variables", "gpus", "ranks"),
    [
        ({}, 8, 1),
        ({"LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "64", "SLURM_STEP_TASKS_PER_NODE": "1(x16)"}, 8, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x16),5"}, 1, 5),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 0, 2),
        ({"WORLD_SIZE": "32"}, 4, 4),
        ({"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": ""}, 0, 2),
    ],
)
def test_ranks_share_the_pinned_memory_and_the_default_budget(machine, monkeypatch, variables, gpus, ranks):
    machine(limited(JOB, 40 * GiB))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert _pool.share_for_offloading() == 20 * GiB // ranks
    assert 28 * GiB < ranks * memkit.fit(torch.nn.Linear(2, 2))._driver.total <= 32 * GiB


@pytest.mark.parametrize(
    ("files", "jobs", "compilers"),
    [
        ({}, "", 64),
        ({}, " 3 ", 3),
        (limited(JOB, 5 * GiB // 2), "16", 2),
        (limited(JOB, GiB // 2), "", 1),
        ({f"/sys/fs/cgroup{JOB}/cpu.max": "400000 100000\n", "/sys/fs/cgroup/cpu.max": "max 100000\n"}, "", 4),
    ],
)
def test_the_build_starts_as_many_compilers_as_there_is_room_for(machine, monkeypatch, files, jobs, compilers):
    machine(files)
    monkeypatch.setenv("MAX_JOBS", jobs)
    assert build._compilers_at_once() == compilers


def test_a_count_of_compilers_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "many")
    with pytest.raises(build.BuildError, match=r"MAX_JOBS .* 'many'"):
        build._compilers_at_once()
