"""Lets torch's own autograd differentiate work on shards. Such work lies in a *region*, between `enter` and `leave`.

Inside, each rank builds a graph of its own, so no gradient may travel there. How a tensor lies fixes its gradient:

    at     the tensor                         its gradient
    enter  is split                           is split alike
           is whole where the work is split   is a pending sum
           has repeated heads                 is summed over the ranks that hold each
    leave  is split                           is split alike
           is a pending sum                   is whole
           has repeated heads                 goes to the first rank that holds each

A token leads from `enter` to `leave`, so that both nodes run even on a rank whose result is empty. It gets a gradient
unless no result does.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded import compat
from sharded.comm import Group
from sharded.compat import PLAIN_TYPES
from sharded.layout import Layout
from sharded.layout.grid import Axes
from sharded.layout.split import without_repeats
from sharded.tensor.autograd import (
    GradientTarget,
    check_backward,
    expect_gradient,
    local_gradient,
    mark_as_sole_owner,
    mark_local,
    strided,
)
from sharded.tensor.form import contiguous_form
from sharded.tensor.sharded_tensor import local_as, wrap_result
from sharded.tensor.terms import common_parts, pooled_slot, slot_for


class RegionInput(NamedTuple):
    """An operand of a region."""

    tensor: Any  # or None
    layout: Layout  # how the work needs it
    summed_over: Axes = ()  # along these, ranks hold the same elements but do different work with them
    is_zero: bool = False  # another rank adds it to a pending sum
    is_factor: bool = False  # of a product, so its gradient lies in new memory


def enter(group: Group, op: str, needs: Sequence[RegionInput]) -> tuple[Tensor | None, list[Any]]:
    """The token, and this rank's part of each operand."""
    with torch.no_grad():
        parts = [
            None if need.tensor is None else local_as(need.tensor, need.layout, group, op).detach() for need in needs
        ]
        parts = [
            torch.zeros_like(part) if need.is_zero and part is not None else part
            for part, need in zip(parts, needs, strict=True)
        ]
    return enter_with(group, needs, parts)


def enter_with(group: Group, needs: Sequence[RegionInput], parts: list[Any]) -> tuple[Tensor | None, list[Any]]:
    """As `enter`, given the parts as new tensors that autograd doesn't know."""
    wanted = [at for at, need in enumerate(needs) if need.tensor is not None and need.tensor.requires_grad]
    token = None
    if wanted and torch.is_grad_enabled():
        sources, layouts = zip(*(_source_of(needs[at], group) for at in wanted), strict=True)
        are_factors = [needs[at].is_factor for at in wanted]
        token, *linked = _Enter.apply(group, layouts, are_factors, [parts[at] for at in wanted], *sources)
        for at, part in zip(wanted, linked, strict=True):
            parts[at] = part
    return token, [mark_local(part) if part is not None and torch.is_grad_enabled() else part for part in parts]


def _source_of(need: RegionInput, group: Group) -> tuple[Tensor, Layout | None]:
    """What gets the operand's gradient, and how that lies. A slot takes it as it is."""
    tensor, layout = need.tensor, need.layout
    if layout.has_repeats:
        return slot_for(tensor, layout, group), None
    if layout.is_whole and need.summed_over and (slot := pooled_slot(tensor, layout, group)) is not None:
        return slot, None
    layout = Layout(layout.grid, layout.shape, layout.splits, need.summed_over)
    form = GradientTarget.of(tensor).form
    if not (layout.is_whole if form is None else form.layout is layout):
        expect_gradient(tensor)
    return tensor, layout


def _empty_token(like: Tensor) -> Tensor:
    return like.new_empty(0, dtype=torch.float32)  # operands and results may be complex or integers


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, layouts: Any, are_factors: Any, parts: list[Tensor], *sources: Tensor) -> tuple:
        ctx.set_materialize_grads(False)
        ctx.group, ctx.layouts, ctx.are_factors = group, layouts, are_factors
        ctx.kinds = [(part.shape, part.dtype, part.device) for part in parts]
        return _empty_token(parts[0]), *parts

    @staticmethod
    def backward(ctx: Any, token: Tensor | None, *found: Tensor | None) -> tuple:
        check_backward()
        if token is None and all(each is None for each in found):  # no result got a gradient, on any rank
            return (None,) * (4 + len(found))
        parts = [
            torch.zeros(shape, dtype=dtype, device=device) if part is None else part
            for part, (shape, dtype, device) in zip(found, ctx.kinds, strict=True)
        ]
        gradients = [
            part if layout is None else wrap_result(strided(part).contiguous(), contiguous_form(ctx.group, layout))
            for part, layout in zip(parts, ctx.layouts, strict=True)
        ]
        for gradient in compress(gradients, ctx.are_factors):
            mark_as_sole_owner(gradient)
        return None, None, None, None, *gradients


class Results(NamedTuple):
    """What a region has computed."""

    parts: Sequence[Tensor]  # this rank's
    layouts: Sequence[Layout]  # how those lie
    build: Callable[..., Sequence[Tensor]]  # makes the results from the parts
    saved: Sequence[Any] = ()  # operands that the backward pass reads, so that all ranks notice a write to one
    saved_results: Sequence[int] = ()  # the places of the results that it reads


def leave(group: Group, op: str, token: Tensor | None, results: Results) -> tuple[Any, ...]:
    return _Leave.apply(group, op, results, token, *results.parts)


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, op: str, results: Results, token: Tensor | None, *parts: Tensor) -> tuple:
        ctx.set_materialize_grads(False)
        ctx.group, ctx.op, ctx.layouts, ctx.takes_any_gradient = group, op, results.layouts, True
        with compat.without_torch_functions():  # or a block would mark these as local too
            detached = [part.detach() for part in parts]
        built = [each.detach() if type(each) in PLAIN_TYPES else each for each in results.build(*detached)]
        # Activation checkpointing runs the forward pass again up to the last saved tensor, so every rank saves one.
        ctx.save_for_backward(_empty_token(parts[0]), *results.saved, *(built[at] for at in results.saved_results))
        return tuple(built)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple:
        check_backward()
        empty, *_ = ctx.saved_tensors  # which raises if one has been written or freed
        parts = [
            None if gradient is None else _own_gradient(gradient, layout, ctx.group, ctx.op)
            for gradient, layout in zip(gradients, ctx.layouts, strict=True)
        ]
        has_token = ctx.needs_input_grad[3] and any(each is not None for each in gradients)
        return None, None, None, empty if has_token else None, *parts


def _own_gradient(gradient: Tensor, layout: Layout, group: Group, op: str) -> Tensor:
    dim = layout.segmented_dim
    if dim is None or not layout.has_repeats:
        return local_gradient(gradient, layout, group, op)
    first = layout.with_split(dim, without_repeats(layout.splits[dim]))
    counted = local_gradient(gradient, first, group, op)
    part = counted.new_zeros(layout.local_shape(group.rank))
    for target, source in common_parts(
        dim, (part, layout.held(group.rank, dim)), (counted, first.held(group.rank, dim))
    ):
        target.copy_(source)
    return part


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, group: Group, op: str) -> Tensor:
        ctx.set_materialize_grads(False)
        return group.reduce(term, op).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple:
        return gradient, None, None


def total_of(term: Tensor, group: Group, op: str) -> Tensor:
    """The sum over ranks, as the last step of a region. All ranks then get one gradient, which is also each term's."""
    return _Total.apply(term, group, op) if term.requires_grad else group.reduce(term, op)
