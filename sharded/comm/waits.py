"""What this rank waits in, and whether it has done its part in another's wait. A thread beside the program asks.

The ranks of a group number their collectives alike. So a rank is absent from one if its own count is lower.
"""

import functools
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch.distributed as dist

from sharded import compat
from sharded.comm.connection import Connection
from sharded.comm.group import Group, group_of, known_groups
from sharded.comm.transports.shm import SharedMemoryTransport


class Wait(NamedTuple):
    kind: Literal["shm", "gloo", "nccl", "message", "new group"]
    group_name: str
    peers: tuple[int, ...]  # the ranks that it can't end without, by their number in the default group
    number: int
    what: str
    file_name: str = ""  # over shared memory, since a group that restarts counts anew

    @property
    def can_restart(self) -> bool:
        """Whether the group can be used again once the wait has been ended."""
        return self.kind == "shm"


_last_progress: dict[str, frozenset] = {}


def current() -> list[Wait]:
    """Those of all threads. One over Gloo or NCCL shows only once it has lasted from one call of this to the next."""
    return [*_shm_waits(), *_gloo_waits(), *_nccl_waits(), *_blocked_calls()]


def group_in_use(top: FrameType) -> str | None:
    """The name of the group in whose collective the thread with this stack is, as far as the stack shows it."""
    if top.f_code.co_filename == compat.C10D_FILE:
        if being_made := compat.group_being_made(top):
            return being_made[0]
        if "group" in top.f_locals:
            return getattr(top.f_locals["group"] or dist.group.WORLD, "group_name", None)
    for frame, _ in traceback.walk_stack(top):
        if frame.f_code is Connection.run.__code__:
            return frame.f_locals["self"].c10d.process_group.group_name
    return None


def is_absent_from(wait: Wait) -> bool:
    """Whether this rank has yet to enter that collective. In doubt, it has entered."""
    process_group = _live_groups().get(wait.group_name)
    if process_group is None:
        return wait.kind == "new group"
    if wait.kind == "shm":
        transport = _shm_of(wait)
        return transport is not None and transport.shared_file.is_behind(transport.rank, wait.number)
    if wait.kind == "gloo":
        return _gloo_count(process_group) < wait.number
    if wait.kind == "nccl":
        return compat.nccl_collective_count(process_group) < wait.number
    return wait.kind == "message"  # torch has no record of these, so only a wait that lasts shows it


def end(wait: Wait, reason: str) -> None:
    """Makes this rank's waits in that group raise, where that can be done."""
    if wait.kind == "shm":
        if transport := _shm_of(wait):
            transport.watchdog.reason_to_stop = reason
    elif process_group := _live_groups().get(wait.group_name):
        connection = group_of(process_group).connection
        if wait.kind == "nccl":
            connection.notices.post_reason(reason)  # the watcher in calls.py aborts NCCL where that is safe
        else:
            connection.c10d.reason_to_stop = reason
            connection.c10d.leave()


def restart_groups(ended: list[Wait]) -> None:
    """All ranks call this between calls. Each of those groups then sets up new shared memory when it is next used."""
    file_names = {wait.file_name for wait in ended}
    for group, transport in list(_on_shm()):
        # A rank that has posted a reason has left the group for good.
        if transport.shared_file.name in file_names and not group.connection.notices.reason():
            group.connection.restart()


def _live_groups() -> dict[str, dist.ProcessGroup]:
    return {each.group_name: each for each in list(compat.live_process_groups())}


def _members(process_group: dist.ProcessGroup) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(process_group))


def _on_shm() -> Iterator[tuple[Group, SharedMemoryTransport]]:
    for group in known_groups():
        if isinstance(transport := group.connection.host, SharedMemoryTransport):
            yield group, transport


def _shm_of(wait: Wait) -> SharedMemoryTransport | None:
    return next((transport for _, transport in _on_shm() if transport.shared_file.name == wait.file_name), None)


def _shm_waits() -> Iterator[Wait]:
    for group, transport in _on_shm():
        file = transport.shared_file
        step = file.steps_of(group.rank)
        late = tuple(peer for index, peer in enumerate(group.global_ranks) if file.is_behind(index, step))
        if late and group.connection.is_usable():
            yield Wait("shm", group.name, late, step, "a collective", file.name)


@functools.lru_cache(maxsize=1)
def _gloo_records(progress: frozenset) -> list[compat.GlooRecord]:
    """Reading them can take a tenth of a second, so it is done again only once `progress` has changed."""
    return compat.gloo_records()


def _has_stalled(backend: str) -> bool:
    """Whether some group has stood still in a collective since the last look."""
    before, now = _last_progress.get(backend, frozenset()), compat.collective_progress(backend)
    _last_progress[backend] = now
    return any(enqueued != ended for _, enqueued, ended in before & now)


def _gloo_waits() -> Iterator[Wait]:
    if _has_stalled("gloo"):
        groups = _live_groups()
        for record in _gloo_records(_last_progress["gloo"]):
            if not record.is_done and record.group_name in groups:
                yield Wait("gloo", record.group_name, _members(groups[record.group_name]), record.number, record.name)


def _gloo_count(process_group: dist.ProcessGroup) -> int:
    """Exact, unless the group's last collective is too old to be on record. It is never too low."""
    with_messages = compat.gloo_operation_count(process_group)
    records = _gloo_records(compat.collective_progress("gloo"))
    numbers = [record.number for record in records if record.group_name == process_group.group_name]
    if numbers:
        return min(numbers[-1], with_messages)  # the record may be of an earlier group with that name
    return with_messages if records and not records[0].is_first else 0


def _nccl_waits() -> Iterator[Wait]:
    """A higher count alone is no wait: capturing a CUDA graph raises it, and replaying one doesn't."""
    has_stalled = _has_stalled("nccl")
    # A group's first collective blocks while NCCL connects, before it is enqueued.
    connecting = {group_in_use(top) for top in _threads_in_c10d()}
    given_up = {group.name for group in known_groups() if group.connection.failure}
    for name, process_group in _live_groups().items():
        may_wait = (has_stalled or name in connecting) and name not in given_up
        if may_wait and "nccl" in dist.get_backend_config(process_group):
            count = compat.nccl_collective_count(process_group)
            yield Wait("nccl", name, _members(process_group), count, "a collective on its GPU")


def _threads_in_c10d() -> list[FrameType]:
    return [top for top in sys._current_frames().values() if top.f_code.co_filename == compat.C10D_FILE]


def _blocked_calls() -> Iterator[Wait]:
    """Torch keeps no record of these, so they are read from the threads' stacks."""
    for frame in _threads_in_c10d():
        if frame.f_code.co_name in ("send", "recv"):
            yield from _message_wait(frame)
        elif being_made := compat.group_being_made(frame):
            yield Wait("new group", *being_made, 0, "new_group")


def _message_wait(frame: FrameType) -> Iterator[Wait]:
    name, arguments = frame.f_code.co_name, frame.f_locals
    side = "dst" if name == "send" else "src"
    process_group: Any = arguments["group"] or dist.group.WORLD
    peers = [peer for peer in _members(process_group) if peer != dist.get_rank()]
    if arguments[side] is not None:
        peers = [arguments[side]]
    elif arguments[f"group_{side}"] is not None:
        peers = [dist.get_global_rank(process_group, arguments[f"group_{side}"])]
    if len(peers) == 1 and "gloo" in dist.get_backend_config(process_group):  # else any rank may still send
        yield Wait("message", process_group.group_name, (peers[0],), compat.gloo_operation_count(process_group), name)
