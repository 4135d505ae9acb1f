"""The file in shared memory that the ranks of one host map."""

from __future__ import annotations

import ctypes
import mmap
import os
import secrets
import sys
import weakref
from contextlib import suppress
from pathlib import Path

from sharded.comm import settings
from sharded.comm.intent import Intent
from sharded.comm.messages import all_gather_json
from sharded.comm.transports.c10d import C10dTransport
from sharded.kernels import native

if sys.platform != "win32":
    import fcntl

FOLDER = Path("/dev/shm")


class SharedFile:
    """A mapped file. Each rank locks its own byte of it, and the kernel frees that lock when the rank dies."""

    def __init__(self, name: str, rank: int, ranks: int, *, create: bool) -> None:
        self.name, self._rank, size = name, rank, ranks * native.cpu.RANK_BYTES
        flags = os.O_RDWR | os.O_NOFOLLOW
        if create:
            flags |= os.O_CREAT | os.O_EXCL
        self._file = os.open(FOLDER / name, flags, 0o600)
        weakref.finalize(self, os.close, self._file)
        if create:
            os.posix_fallocate(self._file, 0, size)  # a full tmpfs fails here, and not with SIGBUS later
        if os.fstat(self._file).st_size != size:
            raise OSError(f"{FOLDER / name} has the wrong size")
        self._map = mmap.mmap(self._file, size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)

    def is_attached(self, peer: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, peer)
        except (BlockingIOError, PermissionError):
            return True
        return False

    def steps_of(self, rank: int) -> int:
        """How many steps that rank has entered, modulo 2**32. It is `Control::published` in csrc/channel.h."""
        return ctypes.c_uint32.from_address(self.address + rank * native.cpu.RANK_BYTES).value

    def is_behind(self, rank: int, step: int) -> bool:
        """Whether that rank has yet to enter a step that another has entered."""
        return (self.steps_of(rank) + 1) % 2**32 == step

    def detach(self) -> None:
        """Tells the peers not to wait for this rank. The memory stays mapped."""
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, self._rank)


def why_unavailable() -> str:
    """Why this process can't use shared memory, or "" if it can try."""
    if settings.read()["SHARDED_TRANSPORT"] == "torch":
        return "SHARDED_TRANSPORT=torch is set"
    if native.cpu is None:
        return native.why_missing
    return "" if sys.platform == "linux" and os.access(FOLDER, os.W_OK) else f"{FOLDER} is missing or not writable"


def offer() -> str | None:
    """A name for the file, if this process can use shared memory."""
    return None if why_unavailable() else f"sharded-{os.getpid()}-{secrets.token_hex(16)}"


def attach(c10d: C10dTransport, intent: Intent, name: str) -> SharedFile | None:
    """A collective: every rank gets the file, or none does.

    Rank 0 makes a file with its random name, so finding that file proves that a rank shares rank 0's memory.
    """

    def try_open() -> SharedFile | None:
        with suppress(OSError):
            return SharedFile(name, c10d.rank, c10d.size, create=c10d.rank == 0)
        return None

    try:
        shared_file = try_open() if c10d.rank == 0 else None
        if all_gather_json(c10d, intent, shared_file is not None)[0] and c10d.rank != 0:
            shared_file = try_open()
        return shared_file if all(all_gather_json(c10d, intent, shared_file is not None)) else None
    finally:
        with suppress(OSError):  # on every rank, since rank 0 may have died
            (FOLDER / name).unlink()


def remove_files_of(pid: int) -> None:
    """For a process that is ended, and may be in the middle of `attach`."""
    for file in FOLDER.glob(f"sharded-{pid}-*"):
        with suppress(OSError):
            file.unlink()
