"""Adds up gradients of which each rank has computed only a term, such as that of a norm's weight.

A *slot* stands for a tensor in the graph, and takes this rank's term as a plain tensor in fp32 or wider. Slots that
were made together are summed in one collective. Their tensors then get complete gradients, so hooks see nothing else.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.comm import Group
from sharded.comm.transient import is_transient
from sharded.kernels.modes import unobserved
from sharded.kernels.norm import statistics_dtype
from sharded.layout import Layout, Span
from sharded.layout.spans import merged, offset_in, total_length, without
from sharded.layout.split import without_repeats
from sharded.tensor.autograd import BACKWARD, check_backward, expect_gradient
from sharded.tensor.form import contiguous_form
from sharded.tensor.sharded_tensor import ShardedTensor, wrap_result
from sharded.tensor.state import form_of, local_of

_LARGEST_POOLED = 1 << 16  # elements of a plain parameter

Slots = dict[tuple[int, Layout, Group], Tensor]  # by the tensor's id, and by how its terms lie
_pool: ContextVar[Slots | None] = ContextVar("pool", default=None)


@contextmanager
def pooling(pooled: Sequence[tuple[Tensor, Layout]], group: Group) -> Iterator[Slots]:
    """These parameters get their gradients together."""
    slots = _pooled_slots(pooled, group)
    token = _pool.set(slots)
    try:
        yield slots
    finally:
        _pool.reset(token)


def add_to_pool(parameters: Iterable[Tensor], group: Group) -> None:
    """For transient parameters. They share a sum of their own, which runs once all that follows has been passed."""
    if (pool := _pool.get()) is not None and torch.is_grad_enabled():
        pool.update(_pooled_slots(_with_layouts(parameters, group), group))


def to_pool(parameters: Iterable[Tensor], group: Group) -> list[tuple[Tensor, Layout]]:
    """The small ones, and those with repeated heads, each with the layout of its terms."""
    return _with_layouts(filterfalse(is_transient, parameters), group)


def _with_layouts(parameters: Iterable[Tensor], group: Group) -> list[tuple[Tensor, Layout]]:
    layouts = [(each, _layout_of_terms(each, group)) for each in parameters if each.requires_grad]
    return [(each, layout) for each, layout in layouts if layout]


def _pooled_slots(pooled: Sequence[tuple[Tensor, Layout]], group: Group) -> Slots:
    return {(id(each), layout, group): slot for (each, layout), slot in zip(pooled, _slots(pooled, group), strict=True)}


def is_pooling() -> bool:
    """Whether eager code has called a model, and autograd sees that call."""
    return _pool.get() is not None


def is_pooled(parameter: Tensor, group: Group) -> bool:
    """Whether it gets its gradient only at the end of a model's backward pass."""
    return _layout_of_terms(parameter, group) is not None


def _layout_of_terms(parameter: Tensor, group: Group) -> Layout | None:
    if isinstance(parameter, ShardedTensor):
        form = form_of(parameter)
        return form.layout if form.layout.has_repeats and form.group is group else None
    is_small = parameter.numel() <= _LARGEST_POOLED and type(parameter) is torch.nn.Parameter
    return Layout(group.grid, parameter.shape) if is_small else None


def pooled_slot(tensor: Tensor, layout: Layout, group: Group) -> Tensor | None:
    pool = _pool.get()
    return pool.get((id(tensor), layout, group)) if pool else None


def slot_for(tensor: Tensor, layout: Layout, group: Group) -> Tensor:
    """For terms that lie as `layout` says. Each element is summed over the ranks that hold it."""
    pooled = pooled_slot(tensor, layout, group)
    return _slots([(tensor, layout)], group)[0] if pooled is None else pooled


@unobserved
def _slots(wanted: Sequence[tuple[Tensor, Layout]], group: Group) -> tuple[Tensor, ...]:
    if not wanted:
        return ()
    tensors, layouts = zip(*wanted, strict=True)
    for tensor, layout in wanted:
        if not layout.is_whole:
            expect_gradient(tensor)
    return _Sum.apply(group, layouts, *tensors)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, layouts: Sequence[Layout], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.group, ctx.layouts, ctx.leaves = group, layouts, leaves_among(tensors)
        zeros = [torch.zeros((), dtype=statistics_dtype(each.dtype), device=each.device) for each in tensors]
        return tuple(zero.expand(layout.local_shape(group.rank)) for zero, layout in zip(zeros, layouts, strict=True))

    @staticmethod
    def backward(ctx: Any, *terms: Tensor | None) -> tuple:
        check_backward()
        group, gradients = ctx.group, [None] * len(terms)
        given = {at: term for at, term in enumerate(terms) if term is not None}
        for kind in dict.fromkeys((term.dtype, term.device) for term in given.values()):
            alike = {at: term for at, term in given.items() if (term.dtype, term.device) == kind}
            shared = [_shared_part(term, ctx.layouts[at], group.rank) for at, term in alike.items()]
            totals = group.reduce(torch.cat([each.flatten() for each in shared]), BACKWARD)
            for at, part, total in zip(alike, shared, totals.split([each.numel() for each in shared]), strict=True):
                gradients[at] = _completed(alike[at], total.view(part.shape), ctx.layouts[at], group)
        spare_hooks(ctx.leaves, gradients)
        return None, None, *gradients


def leaves_among(tensors: Iterable[Tensor | None]) -> list[Tensor | None]:
    """With None in place of the others. A node may keep these, as its graph does."""
    with compat.without_subclasses():
        return [each if each is not None and each.is_leaf else None for each in tensors]


def spare_hooks(leaves: Iterable[Tensor | None], gradients: Iterable[Any]) -> None:
    """For a node that serves several tensors. Autograd would call the hooks of one that gets nothing with None."""
    for leaf, gradient in zip(leaves, gradients, strict=True):
        if leaf is not None and gradient is None:
            with compat.without_subclasses():
                hooks = compat.tensor_hooks(leaf)
            hooks.update({key: _UnlessNone(hook) for key, hook in hooks.items() if not _expects_none(hook)})


def _expects_none(hook: Any) -> bool:
    """Ours do, and torch's `register_multi_grad_hook` waits for a call for each tensor in the graph."""
    return str(getattr(hook, "__module__", "")).startswith(("sharded.", "torch.autograd."))


class _UnlessNone:
    def __init__(self, hook: Callable[[Tensor], Any]) -> None:
        self._hook = hook

    def __call__(self, gradient: Tensor | None) -> Any:
        return None if gradient is None else self._hook(gradient)


@lru_cache(maxsize=256)
def _repeated_spans(layout: Layout) -> tuple[Span, ...]:
    split: Any = layout.splits[layout.split_dims[0]]
    pairs = zip(split.held, without_repeats(split).held, strict=True)
    return merged(span for held, first in pairs for span in without(held, first))


def common_parts(dim: int, *buffers: tuple[Tensor, Sequence[Span]]) -> Iterator[list[Tensor]]:
    """Views of the same indices in two buffers, each of which holds its own spans of `dim` end to end."""
    (_, first), (_, second) = buffers
    for start, stop in without(merged(first), without(first, second)):
        yield [buffer.narrow(dim, offset_in(spans, start), stop - start) for buffer, spans in buffers]


def _shared_part(term: Tensor, layout: Layout, rank: int) -> Tensor:
    """What several ranks hold, with zeros where this rank is none of them."""
    if (dim := layout.segmented_dim) is None:
        return term
    spans = _repeated_spans(layout)
    shared = term.new_zeros((*term.shape[:dim], total_length(spans), *term.shape[dim + 1 :]))
    for target, source in common_parts(dim, (shared, spans), (term, layout.held(rank, dim))):
        target.copy_(source)
    return shared


@unobserved
def align_repeats(gradients: Sequence[ShardedTensor], group: Group) -> None:
    """Gives each copy of a repeated head the bits of its first holder, in place."""
    for kind in dict.fromkeys((each.dtype, each.device) for each in gradients):
        alike = [(local_of(each), form_of(each).layout) for each in gradients if (each.dtype, each.device) == kind]
        firsts = [_part_held_first(local, layout, group.rank) for local, layout in alike]
        totals = group.reduce(torch.cat([each.flatten() for each in firsts]), BACKWARD)
        totals_apart = totals.split([each.numel() for each in firsts])
        for (local, layout), first, total in zip(alike, firsts, totals_apart, strict=True):
            _write_shared(local, total.view(first.shape), layout, group.rank)


def _part_held_first(local: Tensor, layout: Layout, rank: int) -> Tensor:
    shared, dim = _shared_part(local, layout, rank), layout.split_dims[0]
    first = layout.with_split(dim, without_repeats(layout.splits[dim]))
    spans = _repeated_spans(layout)
    for start, stop in without(spans, first.held(rank, dim)):
        shared.narrow(dim, offset_in(spans, start), stop - start).zero_()
    return shared


def _write_shared(local: Tensor, shared: Tensor, layout: Layout, rank: int) -> None:
    dim = layout.split_dims[0]
    for target, source in common_parts(dim, (local, layout.held(rank, dim)), (shared, _repeated_spans(layout))):
        target.copy_(source)


def _completed(term: Tensor, total: Tensor, layout: Layout, group: Group) -> Any:
    if layout.segmented_dim is None:
        return total.clone()  # so that no two gradients share a buffer
    local = term.clone(memory_format=torch.contiguous_format)
    _write_shared(local, total, layout, group.rank)
    return wrap_result(local, contiguous_form(group, layout))
