"""What stands in for each collective on one rank alone. The results have the right shapes and dtypes."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sharded.comm.group import Group
from sharded.comm.transports.slots import resized
from sharded.kernels.norm import Norm, add_norm
from sharded.layout import Span

REDUCE, REDUCE_ADD_NORM = inspect.unwrap(Group.reduce), inspect.unwrap(Group.reduce_add_norm)
EXCHANGE = inspect.unwrap(Group.exchange)


def _reduce(group: Group, tensor: Tensor, op: str, dim: int = 0, spans: Sequence[Span] = ()) -> Tensor:
    start, stop = spans[group.rank] if spans else (0, 0)
    return (tensor.narrow(dim, start, stop - start) if spans else tensor).clone(memory_format=torch.contiguous_format)


def _all_gather(group: Group, piece: Tensor, dim: int, spans: Sequence[Span], op: str) -> Tensor:
    return piece.new_zeros(resized(piece.shape, dim, max(stop for _, stop in spans)))


def _reduce_add_norm(
    group: Group, partial: Tensor, dim: int, spans: Sequence[Span], residual: Any, norm: Norm, gather: bool, op: str
) -> tuple[Tensor, Tensor]:
    normed, total = add_norm(_reduce(group, partial, op, dim, spans), residual, norm)
    return _all_gather(group, normed, dim, spans, op) if gather and spans else normed, total


def _exchange(group: Group, outgoing: Any, incoming: Sequence[Tensor | None], *_: Any) -> None:
    for slot in incoming:
        if slot is not None:
            slot.zero_()


def _broadcast(group: Group, tensor: Tensor, source: int, op: str) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


STAND_INS: dict[Callable[..., Any], Callable[..., Any]] = {
    REDUCE: _reduce,
    REDUCE_ADD_NORM: _reduce_add_norm,
    EXCHANGE: _exchange,
    inspect.unwrap(Group.all_gather): _all_gather,
    inspect.unwrap(Group.broadcast): _broadcast,
}
