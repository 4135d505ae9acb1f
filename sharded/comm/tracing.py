"""A record of the collectives that this rank runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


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
def trace() -> Iterator[Trace]:
    """Records each collective that this thread runs inside the block. Traces nest."""
    new = Trace()
    token = active.set((*active.get(), new))
    try:
        yield new
    finally:
        active.reset(token)
