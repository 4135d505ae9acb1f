"""How many CPU cores this process can keep busy."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def available_cores() -> int:
    """A container sees all of its host's cores, but is stalled once it has used its quota of their time."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [quota for folder in _cgroup_folders() if (quota := _quota(folder))]
    return max(1, int(min([visible, *quotas])))


def _cgroup_folders() -> Iterator[Path]:
    """This process's cgroup and those above it. In a container, only the top one may be there."""
    try:
        lines = OWN_CGROUPS.read_text().splitlines()
    except OSError:
        lines = []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):  # version 2, or version 1
            own = Path(path.lstrip("/"))
            root = CGROUP_ROOT / "cpu" if controllers else CGROUP_ROOT
            yield from (root / each for each in (own, *own.parents))


def _quota(folder: Path) -> float | None:
    """In cores. Without a limit, version 2 says "max" and version 1 says -1."""
    for files in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
        with suppress(OSError, ValueError):
            quota, period = " ".join((folder / file).read_text() for file in files).split()
            return int(quota) / int(period) if quota.isdecimal() else None
    return None
