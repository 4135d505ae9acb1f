"""Calls that all ranks make together, such as a model's. If one rank raises inside, the others must not wait for it."""

import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from sharded.comm.connection import Connection
from sharded.comm.group import Group
from sharded.comm.intent import to_raise
from sharded.errors import CollectiveError

# How long a rank that has raised waits for the others to notice, or to raise too, before it leaves the group.
PATIENCE_SECONDS = 3.0
_WATCH_SECONDS = 1.0
_open: ContextVar[tuple[Group, ...]] = ContextVar("open", default=())
_watched: weakref.WeakSet[Connection] = weakref.WeakSet()


@contextmanager
def joint_call(group: Group, op: str) -> Iterator[None]:
    """If the block raises on any rank, it raises on all. Only the outermost such block of a group does anything."""
    if group.size == 1 or group in _open.get():
        yield
        return
    connection = group.connection
    if connection.c10d.has_nccl and connection not in _watched:
        _watched.add(connection)
        threading.Thread(target=_watch, args=[weakref.ref(connection)], daemon=True).start()
    token = _open.set((*_open.get(), group))
    connection.open_calls += 1
    try:
        yield
        if connection.c10d.has_host:  # over NCCL alone, a message would wait for the GPU
            group.all_gather_json(None, f"the end of {op}")
        elif connection.failure:
            raise CollectiveError(connection.failure)
    except BaseException as error:
        _tell_others(connection, error)
        raise
    finally:
        connection.open_calls -= 1
        _open.reset(token)


def _tell_others(connection: Connection, error: BaseException) -> None:
    """The group stays usable over shared memory, or if all ranks have raised at one point. Else this rank leaves it."""
    if connection.failure or connection.has_just_disagreed():
        return  # the others know
    c10d, notice = connection.c10d, to_raise(error)
    if connection.host not in (None, c10d) and not c10d.has_nccl:
        # Shared memory compares intents, so this step ends whichever collective the others are in.
        c10d.patience = PATIENCE_SECONDS
        with suppress(CollectiveError):
            connection.run(connection.transport("").gather_bytes, notice, b"\0")
        c10d.patience = None
        if not connection.failure:
            return
    elif connection.notices.all_raise_after(connection.count, PATIENCE_SECONDS):
        return
    reason = f"rank {c10d.global_ranks[c10d.rank]} {notice.text}"
    connection.notices.post_reason(reason)
    connection.leave(reason)


def _watch(reference: weakref.ref[Connection]) -> None:
    """A rank that waits for its GPU runs no Python, so this thread ends NCCL's wait for a rank that has left.

    It does so only within a call, which then raises. Anywhere else, the unfinished results would pass for right.
    """
    last_count = None
    while (connection := reference()) and connection.is_usable():
        is_stalled, last_count = connection.open_calls and connection.count == last_count, connection.count
        if is_stalled and (reason := connection.notices.reason()):
            connection.leave(reason)
        del connection
        time.sleep(_WATCH_SECONDS)
