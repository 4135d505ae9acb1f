"""The backward of a norm, with that of the reduction and the add that are fused with it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sharded.comm import Group, subgroup_of
from sharded.comm.sequence import rows_layout
from sharded.compat import PLAIN_TYPES
from sharded.kernels.norm import Norm, norm_gradients
from sharded.kernels.reference import norm_gradients as spelled_out
from sharded.layout import Layout
from sharded.tensor.autograd import check_backward, expect_gradient, local_gradient
from sharded.tensor.form import contiguous_form
from sharded.tensor.sharded_tensor import ShardedTensor, local_as, wrap_result
from sharded.tensor.state import form_of
from sharded.tensor.terms import leaves_among, pooled_slot, spare_hooks


def keeps_rows_whole(layout: Layout, normalized_dims: int) -> bool:
    if layout.segmented_dim is not None:
        return False
    return all(dim < len(layout.shape) - normalized_dims for dim in layout.split_dims)


def recorded_norm(op: str, group: Group, compute: Callable[[], tuple], x: Tensor, residual: Any, norm: Norm) -> tuple:
    """`compute` gives the normed tensor. It gives the sum after that, unless the sum is `x` itself."""
    parameters = norm.weight, norm.bias
    for operand in x, residual, *parameters:
        if operand is not None and not isinstance(operand, ShardedTensor):
            expect_gradient(operand)
    whole = Layout(group.grid, norm.shape)
    slots = [None if each is None else pooled_slot(each, whole, group) for each in parameters]
    return _Norm.apply(op, group, compute, norm._replace(weight=None, bias=None), x, residual, *parameters, *slots)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: str, group: Group, compute: Any, norm: Norm, *operands: Any) -> tuple:
        x, _, weight, bias, *slots = operands
        ctx.set_materialize_grads(False)
        ctx.op, ctx.group, ctx.norm, ctx.takes_any_gradient = op, group, norm, True
        ctx.has_slots = [slot is not None for slot in slots]
        ctx.leaves = leaves_among([weight, bias])
        results = tuple(each.detach() if type(each) in PLAIN_TYPES else each for each in compute())
        ctx.save_for_backward(results[1] if len(results) > 1 else x, weight)
        return results

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, of_total: Tensor | None = None) -> tuple:
        check_backward()
        total, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad[6:8]
        of_parameters: list[Any] = [None] * 4  # for the weight and the bias, or for their slots
        if gradient is not None:
            of_total, of_parameters = _gradients(ctx, gradient, of_total, total, weight, wanted)
        else:
            spare_hooks(ctx.leaves, of_parameters[:2])
        of_operands = [of_total if is_needed else None for is_needed in ctx.needs_input_grad[4:6]]
        return None, None, None, None, *of_operands, *of_parameters


def _gradients(ctx: Any, gradient: Tensor, of_total: Any, total: Tensor, weight: Any, wanted: tuple) -> tuple:
    group, op, dims = ctx.group, ctx.op, len(ctx.norm.shape)
    layout = form_of(total).layout if isinstance(total, ShardedTensor) else Layout(group.grid, total.shape)
    rows = rows_layout(layout, None, dims)
    if not keeps_rows_whole(rows, dims):  # its ops exchange the statistics of each row
        of_input, *sums = spelled_out(gradient, of_total, total, ctx.norm._replace(weight=weight), wanted)
        return of_input, [*sums, None, None]

    own: list[Any] = [None if each is None else local_gradient(each, rows, group, op) for each in (gradient, of_total)]
    norm = ctx.norm._replace(
        weight=None if weight is None else local_as(weight, Layout(group.grid, weight.shape), group, op)
    )
    of_rows, *sums = norm_gradients(own[0], own[1], local_as(total, rows, group, op), norm, wanted)
    of_input = wrap_result(of_rows.contiguous(), contiguous_form(group, rows))
    axes, terms = rows.axes_of(rows.split_dims), [each for each in sums if each is not None]
    if not (axes and terms):
        return of_input, [*sums, None, None]
    if axes == rows.grid.axes and tuple(ctx.has_slots) == wanted:
        return of_input, [None, None, *sums]
    totals = iter(subgroup_of(group, rows.grid, axes).group.reduce(torch.stack(terms), op))
    return of_input, [*(None if each is None else next(totals).clone() for each in sums), None, None]
