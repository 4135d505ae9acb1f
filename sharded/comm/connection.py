"""A group's transports, and the guard that every collective on them passes through."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

from sharded import compat
from sharded.comm import messages, peers, settings
from sharded.comm.agreement.checker import Checker
from sharded.comm.intent import Disagreement, Intent, Mismatch
from sharded.comm.notices import Notices
from sharded.comm.transports import shared_file
from sharded.comm.transports.c10d import C10dTransport
from sharded.comm.transports.gloo import GlooTransport
from sharded.comm.transports.protocol import Transport
from sharded.comm.transports.shm import SharedMemoryTransport
from sharded.errors import CollectiveError, ShardingError, not_exportable
from sharded.kernels.modes import is_observed, recorder, unobserved

T = TypeVar("T")


class Connection:
    def __init__(self, c10d: C10dTransport) -> None:
        settings.read()
        self.c10d = c10d
        self.host: Transport | None = None  # for CPU tensors and messages, once it is set up
        self.checks = settings.CHECKING
        self.checker = Checker(c10d, self.checks)
        self._lock = threading.Lock()
        self.failure = ""  # why the group can't be used any more
        self.count = 0  # of the collectives that this rank has begun
        self.count_when_all_raised = -1
        self.open_calls: set[int] = set()  # the threads that are in a joint call: see calls.py
        self.notices = Notices(c10d.process_group.get_group_store(), c10d.rank, c10d.size)
        # A destroyed process group lives on for as long as the user holds it.
        self._process_group, self._live = c10d.reference, compat.live_process_groups()

    def transport(self, op: str, on_host: bool = True) -> Transport:
        """The group's first collective sets up the host's transport. Every rank enters that one."""
        if self.host is None:
            if self.c10d.names.get("cpu") == "gloo" and self.c10d.size > 1:
                self.host = self.run(None, self._choose_host_transport, Intent(op, "the group's first collective"))
            else:
                self.host = self.c10d
        return self.host if on_host else self.c10d

    def _choose_host_transport(self, cause: Intent) -> Transport:
        """Shared memory, if every rank can map the same file. All ranks reach the same choice."""
        intent = Intent("set-up", f"SHARDED_CHECK={self.checks:d}")
        try:
            offers = messages.all_gather_json(self.c10d, intent, [shared_file.offer(), peers.identity()])
        except Mismatch:
            self.checker.find_out(self.c10d, intent)  # which names the setting
            raise
        file_names = [name for name, _ in offers]
        self.c10d.identities = [identity for _, identity in offers]
        if all(file_names) and (mapped := shared_file.attach(self.c10d, intent, file_names[0])):
            return SharedMemoryTransport(self.c10d, mapped)
        return GlooTransport(self.c10d)

    def send(self, message: Callable[..., T], intent: Intent, *args: Any) -> T:
        """As `run`, for a function of `messages`, which compares intents on any transport."""
        host = self.transport(intent.op)
        return self.run(None, self.checker.compared, intent, host, partial(message, host), args)

    def settle(self, intent: Intent, *, waits: bool = False) -> None:
        """Has the ranks compare all that they have noted. See `Checker.settle`."""
        self.run(None, partial(self.checker.settle, self.transport(intent.op), waits=waits), intent)

    def run(self, transport: Transport | None, collective: Callable[..., T], intent: Intent, *args: Any) -> T:
        """Runs a method of the transport, and has the ranks check that they agree. With None, `collective` does.

        It names the op in any failure, and refuses all collectives after one that left the ranks out of step.
        """
        if torch.compiler.is_exporting():
            raise not_exportable(intent.text)
        if compat.dispatch_mode_count():
            if listing := recorder():
                listing.refuse(intent.text)
            if is_observed():
                return unobserved(self.run)(transport, collective, intent, *args)
        if compat.is_in_forward_mode():
            raise ShardingError(f"{intent.text} would drop its tangent: forward-mode derivatives are not offered")
        if not self._lock.acquire(False):
            # Taking turns is no cure: ranks could pair one thread's call with another's, and silently mix their data.
            raise self._fail(intent, "two threads used one process group at once; give each its own")
        try:
            if self.failure or self._process_group() not in self._live:
                raise CollectiveError
            self.count += 1
            is_in_call = threading.get_ident() in self.open_calls
            if transport is self.c10d:
                self.checker.before_unchecked(self.host or transport, intent, is_in_call)
            elif transport is not None and not (is_in_call and intent.is_sum):  # a joint call's end compares notes
                collective, args = self.checker.compared, (transport, collective, args)
            try:
                if compat.is_autocast_on():
                    with compat.without_autocast():  # it would change the dtype of a collective's sums and joins
                        result = collective(intent, *args)
                else:
                    result = collective(intent, *args)
            except Mismatch:
                self.checker.find_out(self.host or self.c10d, intent)
                raise
            if self.failure:  # another thread came in between
                raise CollectiveError
            return result
        except Disagreement as disagreement:
            self.count_when_all_raised = self.count
            if disagreement.strands_gpu:
                self.leave(str(disagreement.error))
            raise disagreement.error from None
        except Mismatch:
            raise self._fail(intent, "a rank is in another collective") from None
        except CollectiveError as error:
            raise self._fail(intent, str(error)) from error.__cause__
        except BaseException as error:
            if self.c10d.interrupted or not isinstance(error, Exception):
                self._fail(intent, f"it was interrupted by {type(error).__name__}")
            raise
        finally:
            self._lock.release()

    def is_usable(self) -> bool:
        return not self.failure and self._process_group() in self._live

    def leave(self, reason: str) -> None:
        """Gives the group up because a rank has raised, and ends every wait on it."""
        self.failure = reason
        (self.host or self.c10d).leave()
        self.c10d.abort_nccl()

    def restart(self) -> None:
        """Forgets a failure over shared memory. Every rank must call this, while none is in a collective."""
        self.host, self.failure, self.c10d.interrupted = None, "", False
        self.count, self.count_when_all_raised = 0, -1
        self.checker.forget()

    def _fail(self, intent: Intent, reason: str) -> CollectiveError:
        failed = f"{intent.text} failed on rank {self.c10d.global_ranks[self.c10d.rank]}"
        if self._process_group() not in self._live:
            return CollectiveError(f"{failed}: its process group has been destroyed; make the tensors on a new one")
        if self.failure:
            return CollectiveError(f"{failed}: make a new group, since this one had an earlier failure: {self.failure}")
        self.failure = f"{failed}: {reason}"
        if intent.error:  # before the others can notice that this rank has left
            self.failure = f"rank {self.c10d.global_ranks[self.c10d.rank]} {intent.text}"
            self.notices.post_reason(self.failure)
        (self.host or self.c10d).leave()
        if (self.open_calls or intent.error) and (posted := self.notices.reason()):
            self.leave(posted if intent.error else f"{failed}: {posted}")
        return CollectiveError(self.failure)
