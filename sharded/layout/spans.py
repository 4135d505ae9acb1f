"""Arithmetic on spans. A span is the (start, stop) of a run of indices along one dim."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

Span = tuple[int, int]
Box = tuple[Span, ...]  # a span for each dim


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def chunk_sizes(length: int, chunks: int) -> list[int]:
    """The sizes that `torch.chunk` gives, padded with zeros so that there are always `chunks` of them."""
    full = -(-length // chunks)
    return [max(0, min(full, length - index * full)) for index in range(chunks)]


def end_to_end(sizes: Iterable[int]) -> list[Span]:
    """Spans of these sizes, one after another: [2, 3] gives [(0, 2), (2, 5)]."""
    return list(pairwise(accumulate(sizes, initial=0)))


def total_length(spans: Iterable[Span]) -> int:
    return sum(stop - start for start, stop in spans)


def merged(spans: Iterable[Span]) -> tuple[Span, ...]:
    """The same indices in as few spans as possible, in ascending order."""
    result: list[Span] = []
    for start, stop in sorted(spans):
        if start >= stop:
            continue
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(stop, result[-1][1])
        else:
            result.append((start, stop))
    return tuple(result)


def without(spans: Sequence[Span], removed: Iterable[Span]) -> tuple[Span, ...]:
    """The indices in `spans` that are not in `removed`: (0, 6) without (2, 4) leaves (0, 2) and (4, 6)."""
    left = tuple(spans)
    for low, high in removed:
        before = [(start, min(stop, low)) for start, stop in left]
        after = [(max(start, high), stop) for start, stop in left]
        left = merged(before + after)
    return left


def offset_in(spans: Iterable[Span], index: int) -> int:
    """Where `index` lies in a buffer that holds the ascending `spans` end to end."""
    return sum(min(index, stop) - start for start, stop in spans if start < index)
