"""The parent's side of `Pool.stream`: it moves the ranks' generators on, an item at a time.

Each item is an ordinary request, so no rank runs ahead of the reader.
"""

from sharded.launch import generators
from sharded.launch.calls import Call, Reply, request


class Stream:
    """No rank runs past the item that the caller has asked for, so that closing finds all at the same one.

    Only rank 0 is waited for. The others may lag, or never yield at all.
    """

    def __init__(self, call: Call) -> None:
        self._call = call
        self._wanted = 0  # how many items the caller has asked for
        self._asked = dict.fromkeys(call.everyone, 0)  # how many each rank has been told to yield
        call.paused.update(call.everyone)

    def next_item(self) -> Reply | None:
        """Rank 0's reply, which says whether there was an item. None after a failure or Ctrl-C."""
        self._wanted += 1
        while self._call.goes_on:
            self._advance(self._wanted)
            for reply in self._receive():
                if reply.rank == 0 and not reply.failed:
                    return reply
        return None

    def run_out(self) -> None:
        """Rank 0 has ended, and the others get to end by themselves too."""
        self._call.paused.discard(0)
        self._call.needed.update(self._call.everyone)
        while (self._call.busy or self._call.paused) and self._call.goes_on:
            self._advance(self._wanted)
            self._receive()

    def close(self) -> None:
        """Closes each generator once it has come as far as rank 0's."""
        call, still_open = self._call, set(self._call.everyone)
        call.paused.clear()
        while (still_open or call.busy) and not call.is_overdue:
            idle = still_open - call.busy
            call.send(idle, request(generators.close_at, self._wanted))
            still_open -= idle
            call.stopping = set(call.everyone) - still_open if still_open else set()
            call.receive()

    def _advance(self, count: int) -> None:
        for rank in sorted(self._call.paused - self._call.busy):
            # A rank that another has had to wait for yields more often than rank 0, and must be let run ahead.
            if self._asked[rank] < count or rank in self._call.needed:
                self._asked[rank] = max(count, self._asked[rank] + 1)
                self._call.send([rank], request(generators.advance_to, self._asked[rank], rank == 0))

    def _receive(self) -> list[Reply]:
        replies = self._call.receive()
        for reply in replies:
            if reply.failed or (reply.rank != 0 and not reply.value()[0]):
                self._call.paused.discard(reply.rank)
        return replies
