"""Calls that all ranks make together, such as a model's. If one rank raises inside, the others must not wait for it."""

import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from sharded.comm.connection import Connection
from sharded.comm.failing import telling_others
from sharded.comm.group import Group
from sharded.comm.intent import to_gather_json
from sharded.errors import CollectiveError, ShardingError
from sharded.kernels.modes import compiler

_WATCH_SECONDS = 1.0
_watched: weakref.WeakSet[Connection] = weakref.WeakSet()


class Ending:
    """A small JSON value that rides on the message with which a joint call ends."""

    own: Any = None
    of_ranks: list[Any] | None = None  # it stays None if the call ends without a message


@contextmanager
def joint_call(group: Group, op: str, *, may_lag: bool = False) -> Iterator[Ending]:
    """If the block raises on any rank, it raises on all. Only the outermost such block of a group does anything."""
    connection, thread, ending = group.connection, threading.get_ident(), Ending()
    if group.size == 1 or thread in connection.open_calls:
        yield ending
        return
    if connection.c10d.has_nccl and connection not in _watched:
        _watched.add(connection)
        threading.Thread(target=_watch, args=[weakref.ref(connection)], daemon=True).start()
    connection.open_calls.add(thread)
    try:
        with telling_others(connection, is_patient=False, may_lag=may_lag):
            yield ending
            _end(group, f"the end of {op}", ending)
    finally:
        connection.open_calls.discard(thread)


def _end(group: Group, op: str, ending: Ending) -> None:
    connection = group.connection
    if not connection.c10d.has_host:  # over NCCL alone, a message would wait for the GPU
        if connection.failure:
            raise CollectiveError(connection.failure)
        group.settle(op)
        return
    ending.of_ranks = group.all_gather_json(ending.own, op)
    if group.ledger.on_device.count:
        connection.run(None, connection.checker.post, to_gather_json(op))


class _Joining(threading.local):
    enter: Callable[[Group], None] | None = None


_joining = _Joining()


@contextmanager
def joint_call_of_any(op: str, involved: Callable[[], Iterable[Group]]) -> Iterator[None]:
    """A joint call of each group that `join`s it, for a block that may involve no group at all.

    It may fail before a group has joined, so it then asks which are `involved`.
    """
    if _joining.enter is not None:
        yield
        return
    with ExitStack() as stack:

        def enter(group: Group) -> None:
            if group.size > 1 and threading.get_ident() not in group.connection.open_calls:
                stack.enter_context(joint_call(group, op, may_lag=True))

        _joining.enter = enter
        try:
            yield
        except BaseException as error:
            for group in () if isinstance(error, ShardingError) else involved():  # each rank finds a refusal itself
                enter(group)
            raise
        finally:
            _joining.enter = None


def join(group: Group) -> None:
    if _joining.enter is not None and not compiler():
        _joining.enter(group)


def _watch(reference: weakref.ref[Connection]) -> None:
    """A rank that waits for its GPU runs no Python, so this thread ends NCCL's wait for a rank that has left.

    It does so only within a call, which then raises. Anywhere else, the unfinished results would pass for right.
    """
    last_count = None
    while (connection := reference()) and connection.is_usable():
        is_stalled, last_count = bool(connection.open_calls) and connection.count == last_count, connection.count
        if is_stalled and (reason := connection.notices.reason()):
            connection.leave(reason)
        del connection
        time.sleep(_WATCH_SECONDS)
