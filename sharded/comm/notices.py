"""Word of a rank's error, left in the group's store.

NCCL can't carry it: the rank doesn't know which collective its peers are in, and must not start another.
"""

from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

_REASON = "sharded/reason for leaving"


class Notices:
    """A store that can't be reached counts as empty. The rank that hosts it may be the one that failed."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._errors = 0

    def all_raise_after(self, collectives: int, seconds: float) -> bool:
        """Says that this rank has raised after that many collectives, and waits for the others to say the same."""
        self._errors += 1
        keys = [f"sharded/error {self._errors}/rank {rank}" for rank in range(self._size)]
        with suppress(RuntimeError):
            self._store.set(keys[self._rank], str(collectives))
            self._store.wait(keys, timedelta(seconds=seconds))
            return all(int(self._store.get(key)) == collectives for key in keys)
        return False

    def post_reason(self, reason: str) -> None:
        with suppress(RuntimeError):
            self._store.set(_REASON, reason)

    def reason(self) -> str:
        """Why a rank has left the group, if one has."""
        with suppress(RuntimeError):
            if self._store.check([_REASON]):
                return self._store.get(_REASON).decode()
        return ""
