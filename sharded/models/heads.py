"""Deals attention heads out to ranks."""

from __future__ import annotations

from typing import Any, NamedTuple

from sharded.layout import Span
from sharded.layout.spans import end_to_end


class Heads(NamedTuple):
    """Each list has a span of heads for each rank."""

    size: int  # features in a head
    group: int  # query heads that share a KV head
    owned: list[Span]  # they tile the query heads

    @staticmethod
    def of(config: Any, ranks: int) -> Heads:
        count = config.num_attention_heads
        groups = getattr(config, "num_key_value_heads", None) or count
        size, group = getattr(config, "head_dim", None) or config.hidden_size // count, count // groups
        if ranks <= groups:
            by_group = [group * each for each in _shares(groups, ranks)]
        else:
            by_group = [each for sharers in _shares(ranks, groups) for each in _shares(group, sharers)]
        # A cut through a group evens out the queries, but both ranks then compute its keys and values.
        return min((Heads(size, group, end_to_end(each)) for each in (by_group, _shares(count, ranks))), key=_most_work)

    @property
    def queries(self) -> list[Span]:
        """Model code can't reshape into zero heads, so a rank that owns none repeats one. The row layer drops it."""
        return [(min(start, stop - 1), stop) for start, stop in self.owned]

    @property
    def keys(self) -> list[Span]:
        return [(start // self.group, (stop - 1) // self.group + 1) for start, stop in self.queries]

    def features(self, part: str) -> list[Span]:
        return [(start * self.size, stop * self.size) for start, stop in getattr(self, part)]

    def keys_by_query(self, rank: int) -> list[int]:
        """For each of a rank's query heads, which of its KV heads that attends to."""
        return [head // self.group - self.keys[rank][0] for head in range(*self.queries[rank])]


def _shares(count: int, sharers: int) -> list[int]:
    return [count // sharers + (index < count % sharers) for index in range(sharers)]


def _most_work(heads: Heads) -> int:
    """A query head costs two projections and its attention, and a KV head two projections."""
    return max(3 * (q[1] - q[0]) + 2 * (kv[1] - kv[0]) for q, kv in zip(heads.queries, heads.keys, strict=True))
