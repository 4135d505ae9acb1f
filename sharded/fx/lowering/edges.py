"""Takes ShardedTensors apart, and puts them together, at the edge of a compiled graph.

Eager code takes the inputs apart and the graph puts them together again, and the results go the other way. One buffer
of each tensor is its *carrier*, whose gradient is this rank's part of the tensor's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded import compat
from sharded.comm.calls import join
from sharded.layout import Layout
from sharded.tensor.autograd import BACKWARD, check_backward, local_gradient, mark_as_likely_owner
from sharded.tensor.form import Form, contiguous_form
from sharded.tensor.sharded_tensor import ShardedTensor, wrap, wrap_result
from sharded.tensor.state import DeferredResidual, contents_of, restore_deferred_add
from sharded.tensor.terms import leaves_among


class Outline(NamedTuple):
    """All of a ShardedTensor but its buffers. With a deferred add, the residual's rows are the carrier."""

    form: Form
    rows: Layout | None

    @staticmethod
    def of(tensor: Tensor) -> Outline:
        _, form, residual = contents_of(tensor)
        return Outline(form, None if residual is None else residual.layout)

    @property
    def gradient_form(self) -> Form:
        return contiguous_form(self.form.group, self.rows or self.form.layout.summed())


def buffers_of(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The carriers, and the terms of those with a deferred add. Autograd knows nothing of either."""
    contents = list(map(contents_of, tensors))
    return (
        [local if residual is None else residual.rows for local, _, residual in contents],
        [local for local, _, residual in contents if residual is not None],
    )


def taken_apart(
    tensors: Sequence[Tensor], outlines: Sequence[Outline], records: bool
) -> tuple[list[Tensor], list[Tensor]]:
    carriers, terms = buffers_of(tensors)
    if records and (places := _needing_gradients(tensors)):
        with torch.enable_grad():  # a graph may switch it
            linked = _Apart.apply(
                [outlines[at] for at in places], [carriers[at] for at in places], *[tensors[at] for at in places]
            )
        for at, carrier in zip(places, linked, strict=True):
            carriers[at] = carrier
    return carriers, terms


def put_together(carriers: Sequence[Tensor], terms: Sequence[Tensor], outlines: Sequence[Outline]) -> list[Any]:
    later_terms = iter(terms)
    tensors: list[Any] = []
    for carrier, (form, rows) in zip(carriers, outlines, strict=True):
        buffer = carrier.detach() if carrier.requires_grad else carrier
        if rows is None:
            tensors.append(wrap(buffer, form))
        else:
            tensors.append(restore_deferred_add(wrap(next(later_terms), form), DeferredResidual(buffer, rows)))
    if places := _needing_gradients(carriers):
        with torch.enable_grad():
            linked = _Together.apply(
                [outlines[at] for at in places], [tensors[at] for at in places], *[carriers[at] for at in places]
            )
        for at, tensor in zip(places, linked, strict=True):
            tensors[at] = tensor
    return tensors


def _needing_gradients(tensors: Sequence[Tensor]) -> list[int]:
    return [at for at, each in enumerate(tensors) if each.requires_grad] if compat.any_requires_grad(*tensors) else []


class _Apart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outlines: list[Outline], carriers: list[Tensor], *tensors: ShardedTensor) -> tuple:
        ctx.set_materialize_grads(False)
        ctx.outlines, ctx.group = outlines, outlines[0].form.group
        ctx.are_leaves = [each is not None for each in leaves_among(tensors)]
        return tuple(each.detach() for each in carriers)

    @staticmethod
    def backward(ctx: Any, *parts: Tensor | None) -> tuple:
        check_backward()
        join(ctx.group)
        gradients = [
            part if part is None else wrap_result(part.contiguous().detach(), outline.gradient_form)
            for part, outline in zip(parts, ctx.outlines, strict=True)
        ]
        for gradient, part, is_leaf in zip(gradients, parts, ctx.are_leaves, strict=True):
            if is_leaf and part is not None and part.is_cpu:  # a CUDA graph would write it again
                mark_as_likely_owner(gradient)
        return None, None, *gradients


class _Together(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outlines: list[Outline], tensors: list[ShardedTensor], *carriers: Tensor) -> tuple:
        ctx.set_materialize_grads(False)
        ctx.forms, ctx.takes_any_gradient = [each.gradient_form for each in outlines], True
        ctx.group = ctx.forms[0].group
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple:
        check_backward()
        pairs = zip(gradients, ctx.forms, strict=True)
        return (
            None,
            None,
            *(
                each if each is None else local_gradient(each, form.layout, form.group, BACKWARD)
                for each, form in pairs
            ),
        )
