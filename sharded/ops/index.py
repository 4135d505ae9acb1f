"""These ops read or write at the positions in an index tensor.

Along the split dim each rank sees the whole index. To read, it supplies the elements that it holds and the results
are summed. To write, it sends the positions that it doesn't hold to a spare slot.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.dispatch.call import Call, Operand, Step, wrap_dim
from sharded.dispatch.registry import composite, internal, rule
from sharded.dispatch.steps import by_signature, solve_call
from sharded.errors import BadIndexError, NoRule, ShardingError
from sharded.kernels.modes import one_call, opaque, unobserved
from sharded.layout import Span
from sharded.layout.signatures import OpSignature, pattern
from sharded.layout.spans import offset_in
from sharded.ops.pointwise import with_in_place
from sharded.tensor.regions import total_of

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
INDEX_DTYPES = (torch.int32, torch.int64)


def as_summable(tensor: Tensor) -> Tensor:
    """Torch only stores some dtypes, such as float8. Their bits can still be cleared, and added to zeros."""
    if tensor.is_floating_point() and tensor.itemsize == 1:
        return tensor.view(torch.uint8)
    return tensor.view(_SIGNED[tensor.dtype]) if tensor.dtype in _SIGNED else tensor


@one_call
@opaque(lambda index, *others, **options: index)
def in_range(index: Tensor, length: int, op: str, *, from_end: bool = False) -> Tensor:
    """`index`, with no negative positions. On a GPU a bad one is a device-side assert, as in torch."""
    lowest = -length if from_end else 0
    if not index.is_cpu:
        compat.assert_on_device(((index >= lowest) & (index < length)).all())
    elif index.numel():
        for extreme in map(int, torch.aminmax(index)):
            if not lowest <= extreme < length:
                raise BadIndexError(f"{op}: index out of range: {extreme} is out of bounds for a dim of size {length}")
    return torch.where(index < 0, index + length, index) if from_end else index


def _in_buffer(index: Tensor, held: Sequence[Span]) -> tuple[Tensor, Tensor]:
    """Where each position lies in a buffer of the `held` spans, and a mask of those that it lacks."""
    (start, stop), *later = held or [(0, 0)]
    positions, foreign = index - start, (index < start) | (index >= stop)
    for start, stop in later:
        inside = (index >= start) & (index < stop)
        positions = torch.where(inside, index - start + offset_in(held, start), positions)
        foreign &= ~inside
    return positions, foreign


def _indexing(
    call: Call,
    signature: OpSignature,
    indexed: dict[str, int],
    *,
    from_end: bool = False,
    as_in_result: Callable[[Tensor], Tensor] | None = None,
) -> Step:
    """`indexed` maps each index operand to the dim of the input that it addresses.

    Reads give `as_in_result`, which reshapes a mask over an index so that it broadcasts against the result.
    """
    input, group, op = call.operands.get("input"), call.group, call.op
    indices = [call.operands.get(name) for name in indexed]
    if input is None or input.ndim == 0 or input.layout.numel == 0:
        raise NoRule
    if not all(each and each.dtype in INDEX_DTYPES for each in indices):
        raise NoRule
    if call.writes and any(stride == 0 and size > 1 for size, stride in zip(input.shape, input.strides, strict=True)):
        raise ShardingError(f"{op}: the target is an expanded view, whose elements share memory; .clone() it")
    if as_in_result:  # torch's backward would scatter into a whole tensor
        signature = replace(signature, saved=" ".join(indexed))
    solution = solve_call(call, signature)
    run, first = call.bind(call.func), call.slot("input")
    layout = solution.inputs["input"]
    split = {call.slot(name): dim for name, dim in indexed.items() if layout.splits[dim]}
    held = {dim: layout.held(group.rank, dim) for dim in split.values()}

    # Where the index is split, only some ranks may hold a bad position. All must know before any writes.
    tell_others = input.device.type == "cpu" and any(not solution.inputs[name].is_whole for name in indexed)

    def check(shards: list[Any]) -> None:
        for name, dim in indexed.items():
            shards[call.slot(name)] = in_range(shards[call.slot(name)], input.shape[dim], op, from_end=from_end)

    @unobserved
    def on_shards(shards: list[Any]) -> Tensor:
        if tell_others:
            group.run_on_all(op, lambda: check(shards))
        else:
            check(shards)
        if not split:
            return run(shards)
        shard, foreign = shards[first], []
        for slot, dim in split.items():
            length = shard.shape[dim]
            positions, lacking = _in_buffer(shards[slot], held[dim])
            foreign.append(lacking)
            if not (as_in_result and length):
                spare = shard.new_zeros([1 if each == dim else size for each, size in enumerate(shards[first].shape)])
                shards[first] = torch.cat([shards[first], spare], dim)
            shards[slot] = positions.masked_fill(lacking, 0 if as_in_result else length)
        result = run(shards)
        if as_in_result:  # -0.0, because adding it changes nothing, not even a zero's sign
            terms = as_summable(result).masked_fill_(as_in_result(reduce(torch.logical_or, foreign)), -0.0)
            total = total_of(terms, call.across(layout, *split.values()).group, op)
            return total if total.dtype is result.dtype else total.view(result.dtype)
        for dim in split.values():
            result = result.narrow(dim, 0, shard.shape[dim])
        return shard.copy_(result) if call.writes else result

    def stand_in(name: str, operand: Operand) -> Tensor:
        ones = operand.miniature()
        return torch.zeros_like(ones) if name in indexed else ones

    return by_signature(call, signature, lambda solution: call.unbind(on_shards), solution=solution, rehearse=stand_in)


def _written(call: Call, inputs: dict[str, str], whole: str = "", broadcast: str = "") -> OpSignature:
    """The result lies as the input does, and only the input's split counts."""
    return OpSignature(inputs, [inputs["input"]], whole=whole, broadcast=broadcast, mutates=call.mutates)


@rule("index_select")
def index_select(call: Call, input: Operand, dim: int, index: Operand) -> Step:
    """Indexing the split dim takes an all-reduce of the result. Other dims need no communication."""
    dim = wrap_dim(dim, input.ndim)
    is_scalar = getattr(index, "ndim", 1) == 0
    count = "1" if is_scalar else "n"
    inputs = {"input": pattern(input.ndim), "index": "" if is_scalar else "n"}
    signature = OpSignature(inputs, [pattern(input.ndim, {dim: count})], whole="n", merged=f"d{dim}")
    return _indexing(
        call, signature, {"index": dim}, as_in_result=lambda mask: mask.view(-1, *[1] * (input.ndim - dim - 1))
    )


def _alongside(input: Operand, dim: int, others: dict[str, Any]) -> tuple[dict[str, str], str]:
    """Patterns for gather and scatter, and their whole labels. Operands may be shorter than the input in any dim."""
    others = {name: each for name, each in others.items() if isinstance(each, Operand)}
    if "index" not in others or any(each.ndim != input.ndim for each in others.values()):
        raise NoRule
    index, source = others["index"], others.get("src", others["index"])
    for each in range(input.ndim):
        if index.shape[each] > source.shape[each] or (each != dim and index.shape[each] > input.shape[each]):
            raise NoRule
    own = [
        each
        for each in range(input.ndim)
        if each == dim or not input.shape[each] == index.shape[each] == source.shape[each]
    ]
    inputs = {name: pattern(input.ndim, {each: f"{name}{each}" for each in own}) for name in others}
    whole = [f"index{each}" for each in own] + [f"d{each}" for each in own if each != dim]
    return {"input": pattern(input.ndim), **inputs}, " ".join(whole)


@rule("gather")
def gather(call: Call, input: Operand, dim: int, index: Operand, *, sparse_grad: bool = False) -> Step:
    """Indexing the split dim takes an all-reduce of the result. Other dims need no communication."""
    dim = wrap_dim(dim, input.ndim)
    inputs, whole = _alongside(input, dim, {"index": index})
    signature = OpSignature(inputs, [inputs["index"]], whole=whole, merged=f"d{dim}")
    return _indexing(call, signature, {"index": dim}, as_in_result=lambda mask: mask)


@composite("take_along_dim")
def take_along_dim(func: Any, input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """This communicates as `gather` does."""
    if dim is None or input.ndim != indices.ndim or not input.numel() or indices.dtype is not torch.int64:
        raise NoRule
    dim = wrap_dim(dim, input.ndim)
    sizes = [b if a == 1 else a for a, b in zip(input.shape, indices.shape, strict=True)]
    sizes[dim] = -1
    return torch.gather(
        input.expand(sizes), dim, torch.where(indices < 0, indices + input.shape[dim], indices).expand(sizes)
    )


@rule(with_in_place("scatter scatter_add scatter_reduce"), segments=True)
def scatter(call: Call, input: Operand, dim: int, index: Operand, src: Any = None, *args: Any, **options: Any) -> Step:
    """The input never moves. To write along the split dim, the index and the source are gathered."""
    dim = wrap_dim(dim, input.ndim)
    if isinstance(options.get("value"), Operand):
        raise NoRule
    return _indexing(call, _written(call, *_alongside(input, dim, {"index": index, "src": src})), {"index": dim})


@rule(with_in_place("index_copy index_add index_reduce index_fill"), segments=True)
def index_write(call: Call, input: Operand, dim: int, index: Operand, *args: Any, **options: Any) -> Step:
    """The input never moves. To write along the split dim, the index and the source are gathered."""
    dim, fills = wrap_dim(dim, input.ndim), "fill" in call.op
    if getattr(index, "ndim", 0) != 1:
        raise NoRule
    inputs = dict.fromkeys(call.operands, "" if fills else pattern(input.ndim, {dim: "n"}))
    inputs |= {"input": pattern(input.ndim), "index": "n"}
    if not fills and any(each.ndim != input.ndim for name, each in call.operands.items() if name != "index"):
        raise NoRule
    signature = _written(call, inputs)
    if fills and len(call.operands) > 2:  # the value's gradient counts the positions, which no layout could follow
        signature = replace(signature, saved="index")
    return _indexing(call, signature, {"index": dim}, from_end=fills)


def _leading(call: Call, input: Operand, indices: Sequence[Any]) -> tuple[dict[str, str], dict[str, int], str, str]:
    """For indices of one shape into the first dims: patterns, indexed dims, the indices' labels and the result's."""
    if (
        not all(isinstance(each, Operand) and each.shape == indices[0].shape for each in indices)
        or len(indices) > input.ndim
    ):
        raise NoRule
    indexed = {f"indices[{dim}]": dim for dim in range(len(indices))}
    labels = pattern(indices[0].ndim).replace("d", "n")
    result = f"{labels} {pattern(input.ndim, dict.fromkeys(range(len(indices)), ''))}"
    return {"input": pattern(input.ndim), **dict.fromkeys(indexed, labels)}, indexed, labels, result


@internal("getitem", lambda input, indices: input[indices], lists=True)
def take(call: Call, input: Operand, indices: Sequence[Operand]) -> Step:
    inputs, indexed, labels, result = _leading(call, input, indices)
    signature = OpSignature(inputs, [result], whole=labels, merged=pattern(len(indices)))
    trailing = input.ndim - len(indices)
    return _indexing(
        call, signature, indexed, from_end=True, as_in_result=lambda mask: mask.view((*mask.shape, *[1] * trailing))
    )


@rule("index_put index_put_", lists=True, segments=True)
def index_put(
    call: Call, input: Operand, indices: Sequence[Operand], values: Operand, accumulate: bool = False
) -> Step:
    """The input never moves. To write along the split dim, the indices and the values are gathered."""
    inputs, indexed, _, result = _leading(call, input, indices)
    return _indexing(call, _written(call, inputs | {"values": result}, broadcast="values"), indexed, from_end=True)
