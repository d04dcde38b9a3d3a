"""The cores and memory that this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil
from joblib.externals import loky

MEMORY_FRACTION = 0.8  # of the limit; the rest is for this process and for error in the estimates
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_core_limit() -> int:
    """Return the number of cores that CPU affinity, cgroup quotas and SLURM allow."""
    limits = [loky.cpu_count(), _get_environment_integer("SLURM_CPUS_PER_TASK")]
    for directory in _list_cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = (int(n) for f in files for n in (directory / f).read_text().split())
                limits.append(math.ceil(quota / period))
    return min(limit for limit in limits if limit > 0)


def get_memory_limit() -> int:
    """Return the bytes that workers may use, given free memory, cgroup limits and SLURM."""
    per_core_mb = _get_environment_integer("SLURM_MEM_PER_CPU")
    slurm_mb = _get_environment_integer("SLURM_MEM_PER_NODE") or per_core_mb * get_core_limit()
    limits = [psutil.virtual_memory().available, slurm_mb << 20]
    for directory in _list_cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((directory / name).read_text()))
    return int(MEMORY_FRACTION * min(limit for limit in limits if limit > 0))


def _list_cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and all of its ancestors, in cgroup versions 1 and 2."""
    with suppress(OSError):
        for line in CGROUP_MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                cgroup = PurePosixPath(path.lstrip("/"))
                yield from (CGROUP_ROOT / controllers / p for p in (cgroup, *cgroup.parents))


def _get_environment_integer(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdigit() else 0
