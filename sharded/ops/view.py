"""These ops view or reshape a tensor. Torch works out the result on a meta tensor, and the split follows its dim."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.dispatch.call import Call, Operand, Step
from sharded.dispatch.local_step import view_step
from sharded.dispatch.registry import composite, internal, rule
from sharded.errors import NoRule, ShapeError
from sharded.kernels.modes import compiler, unobserved
from sharded.layout import Layout
from sharded.layout.moves import is_local
from sharded.layout.signatures import Solution
from sharded.layout.spans import offset_in
from sharded.layout.views import Walk, keeps_segments, permuted, reshaped, strided
from sharded.ops.fused import wanted_splits
from sharded.tensor.form import Form, dense_strides
from sharded.tensor.linking import OnePart
from sharded.tensor.sharded_tensor import ShardedTensor, wrap
from sharded.tensor.state import Remake, as_snapshot, form_of, local_of, moved_local, placeholder, view_of


def _on_meta(call: Call, input: Tensor | None = None) -> tuple[Any, dict[str, Any]]:
    try:
        return call.rehearse(lambda name, operand: operand.meta() if input is None or name != "input" else input)
    except RuntimeError as error:
        raise ShapeError(f"{call.op}: {error} (input is {call.operands['input'].layout})") from None


def _with_numbers(call: Call) -> Step | None:
    """Sizes may come as tensors. A step is made for values, so those are read, and the op is called again."""
    slots = [call.slot(name) for name in call.operands if name != "input"]
    if not slots or call.op.endswith("_as"):
        return None
    for size in (call.values[slot] for slot in slots):
        if size.dtype not in (torch.int32, torch.int64) or (size.layout.numel != 1 and call.op != "tensor_split"):
            raise NoRule
    again = call.bind(call.func)
    return lambda values: again([value.tolist() if slot in slots else value for slot, value in enumerate(values)])


@rule("view view_as reshape reshape_as flatten unflatten ravel", first_operand_only=True, segments=True)
def reshape(call: Call, input: Operand, *args: Any, **kwargs: Any) -> Step:
    """These need no communication if each rank's elements form one span of a dim of the result. Otherwise they take an
    all-to-all.
    """
    if step := _with_numbers(call):
        return step
    result, arguments = _on_meta(call)
    slot, op = call.slot("input"), call.op
    if not input.sharded:  # plain.view_as(sharded)
        return lambda values: call.func(values[slot], result)
    if result.dtype != input.dtype:
        if result.itemsize != input.dtype.itemsize or input.layout.pending:
            raise NoRule
        cast = partial(Tensor.view, dtype=result.dtype)
        return lambda values: view_of(values[slot], cast(local_of(values[slot])), form_of(values[slot]), cast)
    if not keeps_segments(input.layout, result.shape):
        raise NoRule
    source, target = reshaped(input.layout, result.shape)
    if source is not input.layout and (fused := _as_a_layer_wants(call, input.layout, result.shape)):
        source, target = input.layout, fused
    call.runs_on_shards(Solution({"input": source}, [target]))
    form, local_shape = Form(call.group, target, result.stride()), target.local_shape(call.group.rank)
    # Ranks that don't own a scalar hold a placeholder, which has an element that an empty shard has not.
    needs_placeholder = math.prod(local_shape) != math.prod(source.local_shape(call.group.rank))
    sizes: Any = local_shape or [()]  # torch reads separate arguments faster than a tuple
    remake = partial(Tensor.view, size=form.shape)

    def view_of_nothing(values: Sequence[Any]) -> Tensor:
        return view_of(values[slot], placeholder(values[slot], local_shape), form, remake)

    def copy(values: Sequence[Any]) -> ShardedTensor:
        return wrap(form.arrange(moved_local(values[slot], source, op, copy=True).view(local_shape)), form)

    def snapshot(values: Sequence[Any]) -> Tensor:
        return as_snapshot(copy(values), [values[slot]], f"the {op} that made it moved data between ranks")

    if not compat.is_alias(result, arguments["input"]):
        return copy
    if source is not input.layout and not is_local(input.layout, source):
        return snapshot
    return view_of_nothing if needs_placeholder else view_step(slot, form, remake, Tensor.view, *sizes)


def _as_a_layer_wants(call: Call, layout: Layout, shape: Sequence[int]) -> Layout | None:
    """The result of merging dims such as [3, heads, size] into a last one with segments, if no element moves."""
    for split in wanted_splits(call.group, shape[-1]) if shape and layout.grid == call.group.grid else ():
        fused = Layout(layout.grid, shape).with_split(len(shape) - 1, split)
        if keeps_segments(fused, layout.shape) and reshaped(fused, layout.shape)[1] is layout:
            return fused
    return None


@rule("view_as_complex view_as_real")
def view_of_pairs(call: Call, input: Operand) -> Step:
    """These need no communication. The dim of the real and the imaginary part must not be split."""
    result, _ = _on_meta(call)
    splits = (*input.layout.splits, None)
    if input.layout.pending or input.layout.owner or any(splits[min(result.ndim, input.ndim) :]):
        raise NoRule
    form = Form(call.group, Layout(call.grid, result.shape, splits[: result.ndim]), result.stride())
    shape, slot = form.layout.local_shape(call.group.rank), call.slot("input")
    if 0 in shape:  # an empty shard may have strides that torch refuses
        return lambda values: view_of(
            values[slot], local_of(values[slot]).new_empty(shape, dtype=result.dtype), form, call.func
        )
    return view_step(slot, form, call.func, call.func)


@rule("transpose swapaxes swapdims t permute movedim moveaxis", segments=True)
def permute(call: Call, input: Operand, *args: Any, **kwargs: Any) -> Step:
    """These need no communication."""
    if step := _with_numbers(call):
        return step
    # With strides 0, 1, 2, ..., the result's strides spell out the permutation.
    numbered, _ = _on_meta(call, torch.empty_strided([1] * input.ndim, list(range(input.ndim)), device="meta"))
    order, slot = numbered.stride(), call.slot("input")
    layout = permuted(input.layout, order) if order else input.layout
    call.runs_on_shards(Solution({"input": input.layout}, [layout]))
    form = Form(call.group, layout, tuple(input.strides[dim] for dim in order))
    moved = [dim for dim, old in enumerate(order) if dim != old]
    remake = partial(Tensor.permute, dims=order)
    if len(moved) == 2:  # which is quicker than `permute`
        return view_step(slot, form, remake, Tensor.transpose, *moved)
    dims: Any = order or [()]
    return view_step(slot, form, remake, Tensor.permute, *dims)


def _reverse_dims(tensor: Tensor) -> Tensor:
    return tensor.permute(tuple(reversed(range(tensor.ndim))))


PROPERTIES = {
    "T": property(_reverse_dims),
    "mT": property(lambda tensor: tensor.transpose(-2, -1)),
    "mH": property(lambda tensor: tensor.mT.conj()),
    "real": property(torch.real, lambda tensor, value: Tensor.real.__set__(tensor, value)),  # type: ignore[attr-defined]
}


@rule(
    "chunk unsafe_chunk split unsafe_split split_with_sizes tensor_split hsplit vsplit dsplit unbind narrow select "
    "squeeze unsqueeze expand expand_as broadcast_to",
    first_operand_only=True,
    segments=True,
)
def parts(call: Call, input: Operand, *args: Any, **kwargs: Any) -> Step:
    """These need no communication. Each element stays on its rank, even where an integer picks from the split dim."""
    if step := _with_numbers(call):
        return step
    slot, (results, _) = call.slot("input"), _on_meta(call)
    if not input.sharded:  # plain.expand_as(sharded)
        return lambda values: call.func(values[slot], results)
    # With these strides no two dims can be confused, so a result's strides and offset show its path in the base.
    tags = dense_strides([2 * size + 1 for size in input.shape])
    tagged, _ = _on_meta(call, torch.empty_strided(input.shape, tags, device="meta"))
    if isinstance(results, Tensor):
        make = _part(call, input, tags, tagged, results.stride(), _remake(call))
        return lambda values: make(values[slot])
    all_parts = _remake(call)
    makers = [
        _part(call, input, tags, part, result.stride(), OnePart(all_parts, index))
        for index, (part, result) in enumerate(zip(tagged, results, strict=True))
    ]
    return lambda values: tuple(make(values[slot]) for make in makers)


sliced = internal("getitem", Tensor.__getitem__, segments=True)(parts)


def _remake(call: Call) -> Callable[[Tensor], Any]:
    """Makes the same call on another base."""
    run, slot = call.bind(call.func), call.slot("input")
    # A list of sizes may be changed later, and any other tensor only lends its shape.
    values = [
        each.meta() if isinstance(each, Operand) else tuple(each) if type(each) is list else each
        for each in call.values
    ]
    return lambda base: run([*values[:slot], base, *values[slot + 1 :]])


def _path_in_base(input: Operand, tags: Sequence[int], part: Tensor) -> tuple[list[int], list[Walk]]:
    """The index at which a view begins, and how each of its dims runs. `part` views a base whose strides are `tags`."""
    starts, offset = [], int(part.storage_offset())
    for tag in tags:
        start, offset = divmod(offset, tag)
        starts.append(start)
    walks = [Walk(length) for length in part.shape]
    # The stride of a dim of size 1 is arbitrary, so such a dim comes last, and follows only what no other does.
    for new_dim in sorted(range(part.ndim), key=lambda new_dim: part.shape[new_dim] == 1):
        length, stride = part.shape[new_dim], part.stride(new_dim)
        for dim, tag in enumerate(tags):
            runs_along_dim = stride % tag == 0 and 0 < stride // tag <= 2 * input.shape[dim]
            if runs_along_dim and all(walk.dim != dim for walk in walks):
                walks[new_dim] = Walk(length, dim, stride // tag)
    return starts, walks


def _part(
    call: Call, input: Operand, tags: Sequence[int], part: Tensor, strides: tuple[int, ...], remake: Remake
) -> Callable[[Any], Tensor]:
    """Makes the function that takes this view of a base."""
    layout = input.layout
    starts, walks = _path_in_base(input, tags, part)
    for length, dim, step in walks:
        split = None if dim is None else layout.splits[dim]
        if split and step > 1 and length > 1 and any(len(spans) > 1 for spans in split.segments):
            raise NoRule  # the elements would not lie equally far apart in a buffer of several segments
    if part.numel() == 0 and not {walk.dim for walk in walks}.issuperset(layout.split_dims):
        result = Layout(layout.grid, part.shape)
    else:
        result = strided(layout, starts, walks)
    call.runs_on_shards(Solution({"input": layout}, [result]))
    rank = call.group.rank
    form, shape = Form(call.group, result, strides), result.local_shape(rank)
    if not result.holds_elements(rank):
        return lambda base: view_of(base, placeholder(base, shape), form, remake)

    # This rank's first element of the view: by its index in the whole base, and then in this rank's buffer.
    for new_dim, walk in enumerate(walks):
        if walk.dim is not None:
            starts[walk.dim] += result.held(rank, new_dim)[0][0] * walk.step
    first = [offset_in(layout.held(rank, dim), index) for dim, index in enumerate(starts)]

    def make(base: ShardedTensor) -> Tensor:
        local = local_of(base)
        if compiler():
            return view_of(base, _by_slicing(local, first, walks, shape), form, remake)
        steps = local.stride()
        offset = local.storage_offset() + sum(index * step for index, step in zip(first, steps, strict=True))
        local_strides = [0 if dim is None else steps[dim] * step for _, dim, step in walks]
        return view_of(base, local.as_strided(shape, local_strides, offset), form, remake)

    return make


def _by_slicing(local: Tensor, first: Sequence[int], walks: Sequence[Walk], shape: tuple[int, ...]) -> Tensor:
    """A graph's tensors may lie at other offsets than those that it was traced with, so it can't use `as_strided`."""
    if 0 in shape:
        return local.new_empty(shape)
    index: list[Any] = list(first)
    for length, (_, dim, step) in zip(shape, walks, strict=True):
        if dim is not None:
            index[dim] = slice(first[dim], first[dim] + (length - 1) * step + 1, step)
    dims = [walk.dim for walk in walks if walk.dim is not None]
    view = local[tuple(index)].permute([sorted(dims).index(dim) for dim in dims])
    return view[tuple(None if walk.dim is None else slice(None) for walk in walks)].expand(shape)


@composite("atleast_1d atleast_2d atleast_3d")
def at_least(func: Callable[..., Tensor], *tensors: Any) -> Any:
    """These need no communication."""
    if len(tensors) != 1 or not isinstance(tensors[0], Tensor):
        several = tensors[0] if len(tensors) == 1 else tensors
        return tuple(map(func, several))
    (tensor,) = tensors
    shape = unobserved(lambda: func(torch.empty(tensor.shape, device="meta")).shape)()
    return tensor if shape == tensor.shape else tensor.view(shape)


@composite("broadcast_tensors")
def broadcast_tensors(func: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
    """These need no communication."""
    shape = torch.broadcast_shapes(*(each.shape for each in tensors))
    return tuple(each.expand(shape) for each in tensors)
