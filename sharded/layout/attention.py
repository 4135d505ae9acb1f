"""Chooses how the ranks share the work of attention whose operands are split by token.

    way       each rank attends with          what travels
    heads     all tokens of some heads        a share of the queries, keys, values and results
    queries   some queries, and all keys      all keys and values
    keys      all queries, and its own keys   the queries, and each rank's results

An operand's dims end with head, token and width.
"""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from math import ceil, prod
from typing import NamedTuple

from sharded.layout.grid import Axes
from sharded.layout.layout import Layout
from sharded.layout.moves import received
from sharded.layout.planner import find_moves
from sharded.layout.signatures import OpSignature, Solution, solve
from sharded.layout.split import Split, refined

HEAD, TOKEN = -3, -2
_KEY_ELEMENTS_IN_A_ROUND = 1 << 21  # on a rank; enough work to outweigh the round's collectives


class Way(NamedTuple):
    solution: Solution
    cuts: tuple[int, ...] = ()  # the query heads at which a new round starts, which is a call of its own


class Attention(NamedTuple):
    """One call. Its signature lets the queries be split by token."""

    op: str
    signature: OpSignature
    operands: Mapping[str, Layout]
    is_causal: bool
    group_size: int  # the query heads that share a KV head

    def solved(self, layouts: Mapping[str, Layout], **changes: str) -> Solution:
        """The keys and values follow a split of the heads if that keeps KV groups whole, and else have all heads."""
        solution = solve(self.op, replace(self.signature, **changes), layouts)  # type: ignore[arg-type]
        size = self.group_size
        split = solution.outputs[0].splits[HEAD] if size > 1 else None
        if split and all(edge % size == 0 for span in split.spans for edge in span):
            groups = Split(split.axes, tuple((start // size, stop // size) for start, stop in split.spans))
            for name in "key", "value":
                solution.inputs[name] = _with_split(solution.inputs[name], HEAD, groups)
        return solution

    def cheapest_way(self, result: Layout, may_merge: bool = True) -> Way | None:
        """None if no token dim is split. In every way, all ranks along that split's axes share the work.

        The keys stay split only if the op `may_merge` the ranks' results.
        """
        tokens = next(filter(None, (self.operands[name].splits[TOKEN] for name in ("key", "value", "query"))), None)
        if tokens is None:
            return None
        axes = tokens.axes
        rest = self.solved({name: _without(layout, axes) for name, layout in self.operands.items()}).inputs
        by_heads = self._by_heads(rest["query"], axes)
        ways = [by_heads] if by_heads else []
        if not (by_heads and self.is_causal):  # a causal mask on some of the queries wastes work, which outweighs bytes
            ways.append(self._by_queries(rest["query"], axes))
        if may_merge and (tokens is not self.operands["query"].splits[TOKEN] or self.operands["key"].splits[TOKEN]):
            ways.append(Way(self._led_by("key", _with_split(rest["key"], TOKEN, tokens), rest, merged="key_token")))
        return min(ways, key=lambda way: self._elements_moved(way.solution, result))

    def _led_by(
        self, name: str, layout: Layout, others: Mapping[str, Layout] | None = None, **changes: str
    ) -> Solution:
        others = others or {each: its_layout.whole() for each, its_layout in self.operands.items()}
        return self.solved({**others, name: layout}, **changes)

    def _own_split(self, dim: int, axes: Axes) -> Split | None:
        split = self.operands["query"].splits[dim]
        return split if split and split.axes == axes else None

    def _by_heads(self, query: Layout, axes: Axes) -> Way | None:
        if len(query.shape) < -HEAD:
            return None
        if own := self._own_split(HEAD, axes):
            return Way(self._led_by("query", _with_split(query, HEAD, own)))
        heads, earlier, size = query.shape[HEAD], query.splits[HEAD], self.group_size
        unit = size * query.grid.extent(axes)  # one KV group for each rank
        if heads < unit or (earlier and any(edge % unit for span in earlier.spans for edge in span)):
            return None
        if earlier:
            return Way(self._led_by("query", _with_split(query, HEAD, refined(query.grid, earlier, heads, axes))))
        split = refined(query.grid, None, heads, axes).rechunked(heads // size, size)  # type: ignore[union-attr]
        spare = heads % unit  # these don't divide among the ranks
        cuts = self._cuts(heads - spare, unit) + ((heads - spare,) if spare else ())
        return Way(self._led_by("query", _with_split(query, HEAD, split)), cuts)

    def _cuts(self, heads: int, unit: int) -> tuple[int, ...]:
        """Long keys travel a few heads at a time, to save memory. `unit` query heads give each rank one KV head."""
        query, key = self.operands["query"], self.operands["key"]
        if not (key.splits[TOKEN] and key.numel) or min(len(query.shape), len(key.shape)) < -HEAD:
            return ()
        if key.shape[HEAD] * self.group_size != query.shape[HEAD]:  # one of them is broadcast
            return ()
        size = unit * ceil(_KEY_ELEMENTS_IN_A_ROUND * key.shape[HEAD] / key.numel)
        return tuple(range(size, heads, size))

    def _by_queries(self, query: Layout, axes: Axes) -> Way:
        length = query.shape[TOKEN]
        split = self._own_split(TOKEN, axes) or refined(query.grid, query.splits[TOKEN], length, axes)
        if split and self.is_causal:
            sizes = _equally_hard_runs(length, self.operands["key"].shape[TOKEN], len(split.spans))
            split = Split.from_sizes(split.axes, len(sizes), split.order, sizes)
        has_all_heads = len(query.shape) >= -HEAD and not query.splits[HEAD]
        cuts = self._cuts(query.shape[HEAD], self.group_size) if has_all_heads else ()
        return Way(self._led_by("query", _with_split(query, TOKEN, split)), cuts)

    def _elements_moved(self, solution: Solution, result: Layout) -> int:
        (output,), keys = solution.outputs, solution.inputs["key"].splits[TOKEN]
        trips = [(output, result), *((self.operands[name], layout) for name, layout in solution.inputs.items())]
        moved = sum(sum(received(move)) for trip in trips for move in find_moves(*trip))
        if keys:
            results = sum(prod(output.local_shape(rank)) for rank in range(output.grid.size))
            moved += results * (len(keys.spans) - 1)
        return moved


def _with_split(layout: Layout, dim: int, split: Split | None) -> Layout:
    return layout.with_split(len(layout.shape) + dim, split)


def _without(layout: Layout, axes: Axes) -> Layout:
    splits = (split if split and set(split.axes).isdisjoint(axes) else None for split in layout.splits)
    return Layout(layout.grid, layout.shape, splits)


def _equally_hard_runs(queries: int, keys: int, count: int) -> list[int]:
    """Under a causal mask later queries see more keys, so their runs are shorter."""

    def scores_before(query: int) -> int:
        rising = min(query, keys)
        return rising * (rising + 1) // 2 + (query - rising) * keys

    shares = (scores_before(queries) * part // count for part in range(1, count))
    edges = [0, *(bisect_left(range(queries), share, key=scores_before) for share in shares), queries]
    return [stop - start for start, stop in pairwise(edges)]
