"""What this process may use of its machine: memory and cores, within its cgroups and beside the job's other ranks."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import torch

# For each version of cgroups: a limit, the usage, and the parts of the usage that the kernel can take back.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.high", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)
# From the innermost launcher to the outermost, since Slurm may start one torchrun on each machine.
_LOCAL_RANK_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
    "SLURM_NTASKS_PER_NODE",
)


def free_memory(*, with_swap: bool = False) -> int:
    """The bytes that the machine has free, or fewer if a cgroup around this process allows fewer."""
    fields = dict(re.findall(r"(\w+): +(\d+) kB", Path("/proc/meminfo").read_text()))
    free = (int(fields["MemAvailable"]) + (int(fields["SwapFree"]) if with_swap else 0)) * 1024
    for group in _cgroups("memory"):
        for limit, usage, cache in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # The group is of the other version, or has no limit.
                most = int((group / limit).read_text())
                used = int((group / usage).read_text()) - _reclaimable(group, cache)
                free = min(free, max(most - used, 0))
    return free


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if a cgroup allows less CPU time than they have."""
    cores = len(os.sched_getaffinity(0))
    for group in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # The group is of the other version, or has no limit.
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def local_ranks() -> int:
    """How many ranks of this job share the machine's memory. They all see the same free memory as they start."""
    for name in _LOCAL_RANK_COUNTS:
        # Slurm gives a count for each machine, as in "4(x2),3".
        if counts := re.findall(r"(?:^|,)\s*([1-9]\d*)", os.environ.get(name, "")):
            return max(map(int, counts))
    # Lightning and `torch.multiprocessing.spawn` give only the size of the whole job. Each rank has a GPU of its own.
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        ranks = torch.distributed.get_world_size()
    else:
        ranks = int(size) if (size := os.environ.get("WORLD_SIZE", "").strip()).isdecimal() else 1
    return max(min(ranks, torch.cuda.device_count() or ranks), 1) if ranks > 1 else 1


def _reclaimable(group: Path, names: tuple[str, ...]) -> int:
    try:
        statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except OSError:  # Sandboxes such as gVisor have limits and no statistics.
        return 0
    return sum(int(statistics.get(name, 0)) for name in names)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all those above it. Slurm and systemd set limits along that path."""
    try:
        memberships = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        mounts = [line.split(" ") for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        for _, _, _, root, mount_point, *_, kind, _, options in mounts:
            is_version_1 = kind == "cgroup" and controller in set(controllers.split(",")) & set(options.split(","))
            if is_version_1 or (kind == "cgroup2" and not controllers):
                # A container may have only its own part of the tree mounted.
                group = PurePosixPath(path)
                inner = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
                yield from (Path(mount_point, part) for part in (inner, *inner.parents))
