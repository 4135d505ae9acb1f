"""Tells which ranks of this host have died, which Gloo's errors don't: they give only an address."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

# A process closes its sockets a little before it counts as dead.
_DYING_SECONDS = 0.5


def identity() -> tuple[str, int] | None:
    """This process's id, and what it is unique within. None where there is no /proc."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8] + os.readlink("/proc/self/ns/pid"), os.getpid()
    except OSError:
        return None


def _has_exited(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return True
    except OSError:
        return False


def exited(identities: Sequence[tuple[str, int] | None]) -> list[int]:
    """Which of the ranks with these identities have exited. Only those on this host can be seen."""
    own, deadline = identity(), time.monotonic() + _DYING_SECONDS
    local = {rank: each[1] for rank, each in enumerate(identities) if own and each and each[0] == own[0]}
    while True:
        found = [rank for rank, pid in local.items() if _has_exited(pid)]
        if found or len(local) < 2 or time.monotonic() > deadline:
            return found
        time.sleep(0.02)


def named(ranks: Sequence[int], global_ranks: Sequence[int]) -> str:
    numbers = ", ".join(str(global_ranks[rank]) for rank in ranks)
    return f"ranks {numbers}" if len(ranks) > 1 else f"rank {numbers}"
