"""How many CPU cores this process can keep busy."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# Version 2 keeps the quota and its period in one file, and version 1 in two.
_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])


def available_cores() -> int:
    """The number of cores that this process can keep busy.

    A container sees all of its host's cores, but is stalled once it has used its quota of their time.
    """
    cores: float = _visible_cores()
    for folder in _cgroup_folders():
        if quota := _quota(folder):
            cores = min(cores, quota)
    return max(1, int(cores))


def _visible_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    count = os.cpu_count()
    return 1 if count is None else count


def _cgroup_folders() -> Iterator[Path]:
    """This process's cgroup and those above it. In a container, only the top one may be there."""
    try:
        lines = OWN_CGROUPS.read_text().splitlines()
    except OSError:
        lines = []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2
            root = CGROUP_ROOT
        elif "cpu" in controllers.split(","):  # version 1
            root = CGROUP_ROOT / "cpu"
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (own, *own.parents):
            yield root / folder


def _quota(folder: Path) -> float | None:
    """The cgroup's limit in cores, or None. Without a limit, version 2 says "max" and version 1 says -1."""
    for files in _QUOTA_FILES:
        with suppress(OSError, ValueError):
            quota, period = " ".join((folder / file).read_text() for file in files).split()
            return int(quota) / int(period) if quota.isdecimal() else None
    return None
