"""How a layer's features are split: evenly or by heads, and for a fused weight part by part."""

from collections.abc import Sequence
from functools import lru_cache

from torch import Tensor

from sharded.comm import Group
from sharded.layout import Layout, Span, Split, chunk_sizes
from sharded.layout.spans import end_to_end
from sharded.tensor.sharded_tensor import local_as


def split_of_parts(parts: Sequence[Sequence[Span]]) -> Split:
    """For a dim that is made of `parts`, such as Q, K and V. Each part gives every rank one span of itself."""
    held: list[list[Span]] = [[] for _ in parts[0]]
    offset = 0
    for part in parts:
        for spans, (start, stop) in zip(held, part, strict=True):
            spans.append((offset + start, offset + stop))
        offset += max(stop for _, stop in part)
    return Split.from_segments((0,), held, offset)


def even_split(group: Group, length: int, parts: int = 1, unit: int = 1) -> Split:
    """Cuts each of `parts` equal parts into standard chunks, at multiples of `unit`."""
    size = length // parts
    spans = end_to_end(chunk_sizes(-(-size // unit), group.size))
    return split_of_parts([[(min(start * unit, size), min(stop * unit, size)) for start, stop in spans]] * parts)


@lru_cache(maxsize=1024)
def layout_along(group: Group, shape: Sequence[int], dim: int, split: Split) -> Layout:
    """`shape` may be the whole tensor's or a shard's, since the split knows the length of its dim."""
    return Layout(group.grid, (*shape[:dim], split.length, *shape[dim + 1 :])).with_split(dim, split)


def own_part(group: Group, tensor: Tensor, dim: int, split: Split, op: str) -> Tensor:
    """This rank's buffer of a plain or sharded tensor."""
    return local_as(tensor, layout_along(group, tensor.shape, dim, split), group, op)
