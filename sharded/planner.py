"""Chooses the collective that takes a tensor from one layout to another."""

from __future__ import annotations

from functools import lru_cache
from typing import Literal, NamedTuple

from sharded.layout import Box, Layout


class Move(NamedTuple):
    kind: Literal["slice", "all_gather", "all_to_all", "all_reduce", "reduce_scatter", "broadcast"]
    source: Layout
    target: Layout
    dim: int = 0  # of an all-gather or a reduce-scatter


@lru_cache(maxsize=1024)
def plan_moves(source: Layout, target: Layout) -> tuple[Move, ...]:
    """The same on every rank, so that all run the same collectives. A pending sum is kept or reduced in full."""
    if source is target:
        return ()
    if source.owner is not None:
        return Move("broadcast", source, source.whole()), *plan_moves(source.whole(), target)
    if source.pending != target.pending:
        for dim in target.split_dims:
            split = target.splits[dim]
            if split and split.axes == source.pending and source.splits[dim] is None:
                scattered = source.summed().with_split(dim, split)
                return Move("reduce_scatter", source, scattered, dim), *plan_moves(scattered, target)
        return Move("all_reduce", source, source.summed()), *plan_moves(source.summed(), target)
    if is_local(source, target):
        return (Move("slice", source, target),)
    if len(source.mesh.shape) == 1 and target.is_whole:
        return (Move("all_gather", source, target, source.split_dims[0]),)
    return (Move("all_to_all", source, target),)


def is_local(source: Layout, target: Layout) -> bool:
    """Whether every rank already holds its part of `target`."""
    return all(contains(source.box(rank), target.box(rank)) for rank in range(source.mesh.size))


def intersect(a: Box, b: Box) -> Box | None:
    common = tuple((max(s[0], t[0]), min(s[1], t[1])) for s, t in zip(a, b, strict=True))
    return common if all(start < stop for start, stop in common) else None


def contains(outer: Box, inner: Box) -> bool:
    return any(start == stop for start, stop in inner) or intersect(outer, inner) == inner


def transfer(source: Layout, target: Layout, sender: int, receiver: int) -> Box | None:
    """What `sender` gives `receiver`. Of several ranks with the same data, the one in line with the receiver sends."""
    mesh = source.mesh
    split_axes = {axis for split in source.splits if split for axis in split.axes}
    others = tuple(axis for axis in range(len(mesh.shape)) if axis not in split_axes)
    if mesh.position(sender, others) != mesh.position(receiver, others):
        return None
    return intersect(source.box(sender), target.box(receiver))
