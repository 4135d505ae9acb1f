"""Runs the planner's moves on this rank's plain tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sharded.comm import Group, subgroup_of
from sharded.kernels import autocast
from sharded.kernels.modes import is_observed, unobserved
from sharded.layout import Box, Layout, Span, box_shape
from sharded.layout.moves import Move, transfer
from sharded.layout.planner import find_moves
from sharded.layout.spans import offset_in


def region(local: Tensor, held: Box, wanted: Box) -> Tensor:
    """A view of `wanted`, from the tensor that holds the box `held`."""
    shape = box_shape(wanted)
    if 0 in shape:
        return local.new_empty(shape)
    for dim, (have, want) in enumerate(zip(held, wanted, strict=True)):
        if have != want:
            local = local.narrow(dim, want[0] - have[0], shape[dim])
    return local


@autocast.blind
def select(local: Tensor, dim: int, held: Sequence[Span], wanted: Sequence[Span]) -> Tensor:
    """The `wanted` spans of `dim` end to end, from a buffer of the `held` ones. It may be a view."""
    parts = [local.narrow(dim, offset_in(held, start), stop - start) for start, stop in wanted or [(0, 0)]]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def fill_spans(whole: Tensor, dim: int, spans: Sequence[Span], buffer: Tensor) -> None:
    """The inverse of `select`: writes a buffer that holds `spans` end to end into its places in `whole`."""
    parts = buffer.split([stop - start for start, stop in spans], dim)
    for (start, stop), part in zip(spans, parts, strict=True):
        whole.narrow(dim, start, stop - start).copy_(part)


def reshard(group: Group, local: Tensor, source: Layout, target: Layout, op: str, *, copy: bool = False) -> Tensor:
    """This rank's part of `target`. It may alias `local`; with `copy` it is new and contiguous."""
    return run_moves(group, local, () if source is target else find_moves(source, target), op, copy)


def run_moves(group: Group, local: Tensor, moves: Sequence[Move], op: str, copy: bool) -> Tensor:
    if (moves or copy) and is_observed():
        return unobserved(run_moves)(group, local, moves, op, copy)
    for move in moves:
        local = _run(group, local, move, op)
    if copy and (not moves or moves[-1].kind in ("slice", "select")):
        return local.clone(memory_format=torch.contiguous_format)
    return local


def _run(everyone: Group, local: Tensor, move: Move, op: str) -> Tensor:
    kind, axes, source, target, dim = move
    rank = everyone.rank
    if kind == "slice":
        return region(local, source.box(rank), target.box(rank))
    if kind == "select":
        return select(local, dim, source.held(rank, dim), target.held(rank, dim))
    if kind == "join":
        packed = everyone.all_gather(local, dim, source.packed().spans(dim), op)
        whole = local.new_empty(source.shape)
        fill_spans(whole, dim, [span for peer in range(everyone.size) for span in source.held(peer, dim)], packed)
        return whole
    group, peers = subgroup = subgroup_of(everyone, source.grid, axes)
    if kind == "all_reduce":
        return group.reduce(local, op)
    if kind == "reduce_scatter":
        return group.reduce(local, op, dim, subgroup.spans(target, dim))
    if kind == "all_gather":
        return group.all_gather(local, dim, subgroup.spans(source, dim), op)
    if kind == "broadcast":
        return group.broadcast(local, [source.holds_elements(peer) for peer in peers].index(True), op)
    held, wanted = source.box(rank), target.box(rank)
    out = local.new_empty(box_shape(wanted))
    sent = [transfer(source, target, rank, peer) for peer in peers]
    received = [transfer(source, target, peer, rank) for peer in peers]
    outgoing = [region(local, held, box) if box else None for box in sent]
    group.exchange(outgoing, [region(out, wanted, box) if box else None for box in received], local, kind, op)
    return out


def scatter_from(group: Group, whole: Tensor, source: int, target: Layout, device: torch.device, op: str) -> Tensor:
    """This rank's part of the values that `whole` has on rank `source`."""
    everything = target.whole().box(source)
    out = torch.empty(target.local_shape(group.rank), dtype=whole.dtype, device=device)
    peers = range(group.size)
    outgoing = [region(whole, everything, target.box(peer)) if group.rank == source else None for peer in peers]
    group.exchange(outgoing, [out if peer == source else None for peer in peers], out, "scatter", op)
    return out


def gather_to(group: Group, local: Tensor, source: Layout, destination: int, out: Tensor | None, op: str) -> None:
    """Fills `out`, which only rank `destination` has, with the whole tensor."""
    spans_only = Layout(source.grid, source.shape, source.splits).joined()
    local, source = reshard(group, local, source, spans_only, op), spans_only
    whole, peers = source.whole(), range(group.size)
    boxes = [transfer(source, whole, peer, destination) for peer in peers]
    outgoing = [local if peer == destination and boxes[group.rank] is not None else None for peer in peers]
    incoming = [None if out is None or box is None else region(out, whole.box(destination), box) for box in boxes]
    group.exchange(outgoing, incoming, local, "gather", op)
