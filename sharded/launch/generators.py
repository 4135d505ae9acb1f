"""A rank's side of `Pool.stream`. The parent calls these functions with ordinary requests."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass
class _OpenStream:
    items: Iterator[Any]
    count: int = 0  # of the items that it has yielded


_stream: _OpenStream | None = None


def start(fn: Callable[..., Any], *args: Any) -> None:
    global _stream
    items = fn(*args)
    if not isinstance(items, Iterator):
        raise TypeError(
            f"fn must be a generator function, but it returned {type(items).__name__}; yield the items, or use run"
        )
    _stream = _OpenStream(items)


def advance_to(count: int, wants_item: bool = False) -> tuple[bool, Any]:
    """Runs the generator until it has yielded `count` items in all. Returns whether it has, and the last if wanted."""
    assert _stream is not None
    item = None
    try:
        while _stream.count < count:
            item = next(_stream.items)
            _stream.count += 1
    except StopIteration:
        return False, None
    return True, item if wants_item else None


def close_at(count: int) -> None:
    """A rank that lags first catches up, so that all stop at the same item."""
    global _stream
    if _stream is None:
        return
    try:
        advance_to(count)
        if close := getattr(_stream.items, "close", None):
            close()
    finally:
        _stream = None
