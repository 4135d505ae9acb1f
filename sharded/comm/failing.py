"""Passes one rank's error on to the others, in whichever collective they are waiting for it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sharded.comm import messages
from sharded.comm.connection import Connection
from sharded.comm.intent import to_raise

# How long a rank that has raised waits for the others to notice, or to raise too, before it leaves the group.
PATIENCE_SECONDS = 3.0


@contextmanager
def telling_others(connection: Connection, *, is_patient: bool, may_lag: bool = False) -> Iterator[None]:
    """If the block raises, so does the next collective of each other rank. A collective must follow the block.

    It `is_patient` if all that the others may be in is a message, as when each rank checks its own arguments. This
    rank then waits for them as long as the group does, and they raise the same type of error. Ranks that `may_lag`
    have not met at the start of the block. It waits as long for those, unless they could be waiting for a GPU.
    """
    count_at_start = connection.count
    try:
        yield
    except BaseException as error:
        others_know = connection.failure or count_at_start < connection.count == connection.count_when_all_raised
        if connection.c10d.size > 1 and not others_know:
            is_error = isinstance(error, Exception)  # and not Ctrl-C
            meets_first = not connection.c10d.has_nccl or (connection.host or connection.c10d).meets_quickly
            _tell_others(connection, error, is_patient and is_error, may_lag and meets_first and is_error)
            connection.count_when_all_raised = connection.count
        raise


def _tell_others(connection: Connection, error: BaseException, is_patient: bool, may_lag: bool) -> None:
    """The group stays usable, unless a rank doesn't come in time, or has begun a collective on its GPU."""
    c10d, notice = connection.c10d, to_raise(error, is_patient)
    if is_patient or c10d.names.get("cpu") == "gloo":
        # Every collective on the host starts by comparing intents, so this ends whichever the others are in.
        c10d.patience = None if is_patient or may_lag else PATIENCE_SECONDS
        try:
            with suppress(Exception):  # this rank raises its own error
                connection.send(messages.all_gather_json, notice)
        finally:
            c10d.patience = None
    elif not connection.notices.all_raise_after(connection.count, PATIENCE_SECONDS):
        reason = f"rank {c10d.global_ranks[c10d.rank]} {notice.text}"
        connection.notices.post_reason(reason)
        connection.leave(reason)
    connection.checker.forget()
