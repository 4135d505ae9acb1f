"""Runs torch's flex attention on a box of the scores: some batches, heads, queries and keys."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, map_arg

from sharded import compat
from sharded.kernels.attention import finish
from sharded.kernels.norm import statistics_dtype

Span = tuple[int, int]
_LN_2 = math.log(2)  # torch's op gives its statistics to base 2


class Flex(NamedTuple):
    """The arguments of torch's op that follow the query, the key and the value."""

    score_mod: Callable[..., Tensor]
    block_mask: tuple
    scale: float
    options: dict[str, Any]
    score_captures: tuple = ()
    mask_captures: tuple = ()

    def numbers(self) -> list[float]:
        return sorted(
            {*_numbers_in(self.score_mod, self.score_captures), *_numbers_in(self.block_mask[-1], self.mask_captures)}
        )

    def capturing(self, tensors: Iterable[Tensor]) -> "Flex":
        """With these in place of the captured tensors. Captured numbers go into the mods, as Inductor needs."""
        later = iter(tensors)
        score_mod, score_captures = _with_numbers(self.score_mod, self.score_captures, later)
        mask_mod, mask_captures = _with_numbers(self.block_mask[-1], self.mask_captures, later)
        return Flex(
            score_mod, (*self.block_mask[:-1], mask_mod), self.scale, self.options, score_captures, mask_captures
        )


def is_number(value: Any) -> bool:
    """Dynamo captures a float as a tensor."""
    if type(value) is Tensor:
        return value.ndim == 0 and value.dtype is torch.float64 and value.is_cpu and not value.requires_grad
    return isinstance(value, int | float)


def _numbers_in(mod: Any, captures: tuple) -> Iterator[float]:
    """Those that meet its tensors. Dynamo writes one into the graph, or captures it if it has changed on this rank."""
    if not isinstance(mod, GraphModule):
        return
    inputs = zip(reversed(mod.graph.find_nodes(op="placeholder")), reversed(captures), strict=False)
    known = {node: each for node, each in inputs if is_number(each)}
    for node in mod.graph.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), known.get)
        is_known = node.op.startswith("call") and node.all_input_nodes and known.keys() >= set(node.all_input_nodes)
        if is_known and is_number(result := getattr(Interpreter(mod), node.op)(node.target, args, kwargs)):
            known[node] = result
            continue
        yield from map(float, filter(is_number, compat.tree_leaves((args, kwargs))))


def _with_numbers(mod: Callable[..., Tensor], captures: tuple, tensors: Iterator[Tensor]) -> tuple[Any, tuple]:
    own = tuple(next(tensors) for each in captures if isinstance(each, Tensor))

    def run(*args: Any) -> Tensor:
        count = len(args) - len(own)
        given = iter(args[count:])
        return mod(*args[:count], *(next(given) if isinstance(each, Tensor) else each for each in captures))

    return run, own


class _Mask(NamedTuple):
    """What torch's op finds in the tuple that a BlockMask becomes."""

    lengths: tuple[int, int]
    lists: list[
        tuple[Tensor, Tensor]
    ]  # for each row of blocks, a count and indices: of those to mask, and of full ones
    serves_backward: bool
    block_size: tuple[int, int]
    mask_mod: Callable[..., Tensor]

    @classmethod
    def of(cls, items: Any) -> "_Mask":
        lists = [pair for pair in (items[2:4], items[4:6]) if pair[0] is not None]
        return cls(items[:2], lists, items[7] is not None, items[-3:-1], items[-1])

    @property
    def has_blocks(self) -> bool:
        """A call without a mask gets one block, which is larger than any tensor."""
        return min(self.block_size) < 1 << 30

    def is_cut_by(self, box: Sequence[Span]) -> bool:
        is_shared = math.prod(self.lists[0][0].shape[:-1]) == 1
        return self.has_blocks and not (is_shared and list(box[2:]) == [(0, each) for each in self.lengths])


def is_mask_understood() -> bool:
    """Whether this release of torch has the parts of a block mask where we look for them."""
    from torch.nn.attention.flex_attention import BlockMask, noop_mask

    parts: list[Any] = [torch.empty(1, 1, size, device="meta") for size in range(8)]
    known = BlockMask((3, 5), *parts, BLOCK_SIZE=(7, 9), mask_mod=noop_mask)  # type: ignore[misc]
    found = _Mask.of(known.as_tuple())
    sizes: Any = [each.shape[-1] for pair in found.lists for each in pair]
    return found._replace(lists=sizes) == ((3, 5), [0, 1, 2, 3], True, (7, 9), noop_mask)


def attend_in_box(query: Tensor, key: Tensor, value: Tensor, flex: Flex, box: Sequence[Span]) -> tuple[Tensor, ...]:
    """The result, and each row's log-sum-exp and largest score. The mods get the indices of the whole."""
    if any(start == stop for start, stop in box):
        return _without_scores(query, key, value, flex)
    mask = _Mask.of(flex.block_mask)
    # A box that starts inside a block grows to that block's edge, so that each block keeps its meaning.
    more_queries, more_keys = (
        start % size if mask.has_blocks else 0 for (start, _), size in zip(box[2:], mask.block_size, strict=True)
    )
    grown = [(start - more, stop) for (start, stop), more in zip(box, (0, 0, more_queries, more_keys), strict=True)]
    starts = [start for start, _ in grown]

    def shifted(indices: Sequence[Any]) -> list[Any]:
        return [
            *(index + start if start else index for index, start in zip(indices, starts, strict=False)),
            *indices[4:],
        ]

    def score_mod(score: Tensor, *indices: Any) -> Tensor:
        score = flex.score_mod(score, *shifted(indices))
        return torch.where(indices[3] >= more_keys, score, -math.inf) if more_keys else score

    def mask_mod(*indices: Any) -> Tensor:
        return mask.mask_mod(*shifted(indices))

    blocks = _blocks_in_box(mask, grown) if mask.is_cut_by(grown) else flex.block_mask[:-1]
    operands = _grown(query, more_queries), _grown(key, more_keys), _grown(value, more_keys)
    results = compat.flex_attention(*operands, score_mod, (*blocks, mask_mod), *flex[2:])
    return tuple(each[:, :, more_queries:] if more_queries else each for each in results)


def _without_scores(query: Tensor, key: Tensor, value: Tensor, flex: Flex) -> tuple[Tensor, ...]:
    """Torch's op can't take an empty operand. One score shows the results' dtypes, and raises what others would."""
    with torch.no_grad():
        ones = [each.new_ones(1, 1, 1, each.shape[-1]) for each in (query, key, value)]
        out, *statistics = compat.flex_attention(*ones, *flex)
    rows = query.shape[:-1]
    return (
        query.new_zeros(*rows, value.shape[-1], dtype=out.dtype),
        *(query.new_full(rows, -math.inf, dtype=each.dtype) for each in statistics),
    )


def _grown(tokens: Tensor, count: int) -> Tensor:
    """It repeats the first token. Zeros might give scores that a mod turns into NaN."""
    return torch.cat([tokens[:, :, :1].expand(-1, -1, count, -1), tokens], 2) if count else tokens


def _blocks_in_box(mask: _Mask, box: Sequence[Span]) -> tuple:
    """All but the last item of the box's own block mask. The box starts at the edges of blocks."""
    from torch.nn.attention.flex_attention import BlockMask

    rows, columns = (
        slice(start // size, -(-stop // size)) for (start, stop), size in zip(box[2:], mask.block_size, strict=True)
    )
    by_query: list[Any] = [None] * 4
    by_key: list[Any] = [None] * 4
    for at, (counts, indices) in enumerate(mask.lists):
        for dim, (start, stop) in enumerate(box[:2], -3):
            if counts.ndim >= -dim and (length := counts.shape[dim]) > 1:
                own = torch.arange(start, stop, device=counts.device) % length  # as the kernels broadcast
                counts, indices = counts.index_select(dim, own), indices.index_select(dim - 1, own)
        is_used = _as_grid(counts[..., rows], indices[..., rows, :], columns.stop)[..., columns]
        by_query[2 * at : 2 * at + 2] = _as_lists(is_used)
        if mask.serves_backward:
            by_key[2 * at : 2 * at + 2] = _as_lists(is_used.mT)
    lengths: Any = tuple(stop - start for start, stop in box[2:])
    return BlockMask(lengths, *by_query, *by_key, BLOCK_SIZE=mask.block_size, mask_mod=mask.mask_mod).as_tuple()[:-1]  # type: ignore[misc]


def _as_grid(counts: Tensor, indices: Tensor, width: int) -> Tensor:
    """1 for each listed block among the first `width` of its row."""
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    places = torch.where(is_listed, indices, width).clamp(max=width).long()
    return counts.new_zeros(*counts.shape, width + 1).scatter(-1, places, 1)


def _as_lists(grid: Tensor) -> tuple[Tensor, Tensor]:
    counts, indices = grid.sum(-1), grid.argsort(dim=-1, descending=True, stable=True)
    return counts.int().contiguous(), indices.int().contiguous()


def as_partial(out: Tensor, log_sum: Tensor) -> Tensor:
    """In the form that `attention.merge` takes. Each row's weights sum to 1, which has the gradient of `log_sum`."""
    log_sum = log_sum.to(statistics_dtype(out.dtype))[..., None] * _LN_2
    peak = log_sum.detach()
    total = (log_sum - peak.clamp(min=torch.finfo(peak.dtype).min)).exp()
    return torch.cat([out * total, total, peak], -1)


def from_partial(merged: Tensor) -> tuple[Tensor, Tensor]:
    total, peak = merged[..., -2], merged[..., -1]
    return finish(merged), (total.masked_fill(total == 0, 1).log() + peak) / _LN_2
