"""A record of the collectives that this rank runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Event:
    kind: str
    bytes: int  # payload that this rank receives from others
    op: str
    transport: str


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)

    def __str__(self) -> str:
        """A row for each kind of event, in order of first appearance."""
        sizes: dict[tuple[str, str, str], list[int]] = {}
        for event in self.events:
            sizes.setdefault((event.kind, event.op, event.transport), []).append(event.bytes)
        rows = [("collective", "op", "transport", "calls", "bytes")]
        rows += [(*key, str(len(each)), f"{sum(each):,}") for key, each in sizes.items()]
        rows.append(("total", "", "", str(len(self.events)), f"{sum(event.bytes for event in self.events):,}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(f"{cell:{align}{width}}" for cell, align, width in zip(row, "<<<>>", widths, strict=True))
            for row in rows
        )


active: ContextVar[tuple[Trace, ...]] = ContextVar("traces", default=())


@contextmanager
def paused() -> Iterator[None]:
    """For checks, which are no part of the work that a trace shows."""
    token = active.set(())
    try:
        yield
    finally:
        active.reset(token)


@contextmanager
def trace() -> Iterator[Trace]:
    """Records each collective that this thread runs inside a `with` block. Traces can nest.

    Returns:
        A context manager that gives a trace. Each of its `events` has the collective's `kind`, the `bytes` that this
        rank received, the `op` that caused it and its `transport`. Printing the trace shows a table of them.

    Example:
        >>> x = sharded.ones(sharded.ChunkShardingSpec(0, [0, 1]), 4, 3)
        >>> with sharded.trace() as traced:
        ...     whole = (x + x).full_tensor()
        >>> [(event.kind, event.op, event.bytes) for event in traced.events]
        [('all_gather', 'full_tensor', 24)]
    """
    new = Trace()
    token = active.set((*active.get(), new))
    try:
        with torch.autograd.set_multithreading_enabled(False):  # on a GPU, a backward pass would run in another thread
            yield new
    finally:
        active.reset(token)
