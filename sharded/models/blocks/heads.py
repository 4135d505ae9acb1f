"""Deals attention heads out to ranks."""

from __future__ import annotations

from dataclasses import dataclass

from sharded.layout import Span, Split
from sharded.layout.spans import end_to_end
from sharded.nn.splits import split_of_parts


@dataclass(frozen=True)
class Heads:
    """Each list has a span of heads for each rank."""

    group: int  # query heads that share a KV head
    owned: list[Span]  # they tile the query heads

    @staticmethod
    def deals(count: int, kv_count: int, ranks: int) -> list[Heads]:
        """The ways in which no rank idles unless it must. The one with the least work for the busiest rank is first."""
        group = count // kv_count
        if ranks <= kv_count:
            by_group = [group * each for each in shares(kv_count, ranks)]
        else:
            by_group = [each for sharers in shares(ranks, kv_count) for each in shares(group, sharers)]
        # A cut through a group evens out the queries, but both ranks then compute its keys and values.
        evenly = shares(count, ranks)
        ways = [by_group] if evenly == by_group else [by_group, evenly]
        return sorted((Heads(group, end_to_end(each)) for each in ways), key=_most_work)

    @property
    def count(self) -> int:
        return self.owned[-1][1]

    @property
    def kv_count(self) -> int:
        return self.count // self.group

    @property
    def queries(self) -> list[Span]:
        """Model code can't reshape into zero heads, so a rank that owns none repeats one. The row layer drops it."""
        return [(min(start, stop - 1), stop) for start, stop in self.owned]

    @property
    def keys(self) -> list[Span]:
        return [(start // self.group, (stop - 1) // self.group + 1) for start, stop in self.queries]

    @property
    def cuts_a_group(self) -> bool:
        return any(stop % self.group for _, stop in self.owned)

    def keys_by_query(self, rank: int) -> list[int]:
        """For each of a rank's query heads, which of its KV heads that attends to."""
        return [head // self.group - self.keys[rank][0] for head in range(*self.queries[rank])]

    def fused_by_kind(self, size: int) -> Split:
        """For a layer that gives all queries, then all keys, then all values."""
        return split_of_parts([scaled(each, size) for each in (self.queries, self.keys, self.keys)])

    def fused_by_group(self, size: int) -> Split:
        """For a layer that gives each KV head's queries, its key and its value side by side."""
        stride = self.group + 2
        held = []
        for queries, keys in zip(self.queries, self.keys, strict=True):
            slots = [head // self.group * stride + head % self.group for head in range(*queries)]
            slots += [head * stride + self.group + offset for head in range(*keys) for offset in (0, 1)]
            held.append([(slot * size, (slot + 1) * size) for slot in sorted(slots)])
        return Split.from_segments((0,), held, self.kv_count * stride * size)


def shares(count: int, sharers: int) -> list[int]:
    """Sizes that differ by one at most."""
    return [count // sharers + (index < count % sharers) for index in range(sharers)]


def scaled(spans: list[Span], size: int) -> list[Span]:
    return [(start * size, stop * size) for start, stop in spans]


def by_head(spans: list[Span], size: int = 1) -> Split:
    """The split of a dim that has `size` features for each head."""
    return split_of_parts([scaled(spans, size)])


def _most_work(heads: Heads) -> int:
    """A query head costs two projections and its attention, and a KV head two projections."""
    return max(3 * (q[1] - q[0]) + 2 * (kv[1] - kv[0]) for q, kv in zip(heads.queries, heads.keys, strict=True))
