"""Decides when the ranks of a group compare their intents and their notes, and over which route."""

import marshal
import zlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from sharded import compat
from sharded.comm import messages
from sharded.comm.agreement import verdict
from sharded.comm.agreement.ledger import MARSHAL_VERSION, Ledger
from sharded.comm.agreement.on_device import Posts, is_capturing
from sharded.comm.intent import Disagreement, Intent, Mismatch
from sharded.comm.transports.c10d import C10dTransport
from sharded.comm.transports.protocol import Transport

T = TypeVar("T")

_COMPARING = Intent("set-up", "finding out how the ranks differ")
# Without a host to tell each other, ranks must all read a post at one point. They do so this many posts later.
_POSTS_IN_FLIGHT = 2


class Checker:
    """Its methods raise Disagreement, on all ranks at once. They must run inside `Connection.run`."""

    def __init__(self, c10d: C10dTransport, is_exact: bool) -> None:
        self._c10d, self._is_exact = c10d, is_exact
        device_types = {kind for kind, backend in c10d.names.items() if backend == "nccl" or kind != "cpu"}
        self.ledger, self.posts = Ledger(c10d.size, device_types, is_exact), Posts()
        self._enqueued = 0  # a digest of the collectives that went to the GPU unchecked

    def compared(self, intent: Intent, host: Transport, collective: Callable[..., T], args: tuple = ()) -> T:
        """Runs a collective that compares intents, with a digest of the notes riding on it."""
        ledger, c10d = self.ledger, self._c10d
        c10d.rider = self._enqueued << 32 | (
            zlib.crc32(marshal.dumps(ledger.notes, MARSHAL_VERSION)) if ledger.notes else 0
        )
        if (self.posts.unread or self.posts.difference) and self.posts.read(None if c10d.has_host else 0):
            c10d.rider ^= c10d.rank + 1  # the others may not have read it yet
        try:
            result = collective(intent, *args)
        except Mismatch:
            c10d.rider = 0
            self.find_out(host, intent)
            result = collective(intent, *args)
        finally:
            c10d.rider = 0
        self._enqueued = 0
        if ledger.notes:
            ledger.clear()
        return result

    def find_out(self, host: Transport, intent: Intent) -> None:
        """After a Mismatch. It returns if the ranks differ only by rounding."""
        notes = self.ledger.notes_read_again() or []
        own = verdict.Report(intent.text, intent.error, self.posts.difference, self._enqueued, notes)
        received = messages.all_gather_json(host, _COMPARING, verdict.to_json(own))
        reports = [verdict.Report(*verdict.from_json(each)) for each in received]
        if error := verdict.judge(reports, host.global_ranks, host.rank):
            self.forget()
            raise Disagreement(error, strands_gpu=any(each.enqueued != own.enqueued for each in reports))

    def before_unchecked(self, host: Transport, intent: Intent, is_in_call: bool) -> None:
        """For a collective that compares nothing itself, as NCCL's don't.

        Ranks meet before it if that is cheap. Otherwise they settle once for each op, or at the end of a joint call.
        """
        c10d = self._c10d
        if self._is_exact or (not is_in_call and not self.ledger.is_empty()):
            self.settle(host, intent, waits=self._is_exact)
        elif is_capturing():
            return
        elif host.meets_quickly or (host is not c10d and not c10d.has_nccl):
            self.compared(intent, host, host.meet)
        else:
            self._enqueued = zlib.crc32(intent.digest.to_bytes(8, "little"), self._enqueued)

    def settle(self, host: Transport, intent: Intent, *, waits: bool = False) -> None:
        """Compares all that is noted. Unless it `waits` for the GPU, a difference there raises a little later."""
        if is_capturing():
            self.ledger.name_those_on_device()
            self.post(intent)
        elif waits or self._c10d.has_host:
            self.compared(intent, host, host.meet)
            self.post(intent, waits=waits)
        else:
            self._post_with_notes(intent)

    def post(self, intent: Intent, *, waits: bool = False) -> None:
        """Sends the values that lie on a GPU. The ranks must have noted equally many."""
        if self.ledger.on_device.count:
            with compat.out_of_sight():
                self.posts.post(*self.ledger.on_device.take_slots(self._c10d.device), partial(self._c10d.stack, intent))
        if waits:
            self._raise_difference(0)

    def _post_with_notes(self, intent: Intent) -> None:
        """With NCCL alone, a summary of the notes goes through the GPU too."""
        exact, point = self.ledger.summary()
        subjects = [[f"{intent.op}: a shape, a number or the order of ops, among {self.ledger.subjects()},"]] * 2
        self.ledger.clear()
        digests = [exact, self._enqueued, intent.digest >> 32]
        self._enqueued = 0
        with compat.out_of_sight():
            exact_point = point.new_tensor([2.0 * each for each in digests] + [0.0] * (len(point) - len(digests)))
            slots, names = self.ledger.on_device.take_slots(self._c10d.device)
            own = torch.cat([torch.stack([exact_point, point]).to(slots.device, non_blocking=True), slots])
            self.posts.post(own, lambda: subjects + names(), partial(self._c10d.stack, intent))
        self._raise_difference(_POSTS_IN_FLIGHT)

    def _raise_difference(self, leaving: int) -> None:
        if difference := self.posts.read(leaving):
            self.forget()
            raise Disagreement(verdict.error_for(difference, self._c10d.global_ranks))

    def raise_unread(self) -> None:
        """Waits for the GPU, but not for the other ranks, which all read the same."""
        try:
            self._raise_difference(0)
        except Disagreement as disagreement:
            raise disagreement.error from None

    def forget(self) -> None:
        self.ledger.forget_all()
        self.posts.forget()
        self._enqueued = 0
