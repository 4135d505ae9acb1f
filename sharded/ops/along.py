"""These ops work along some dims, and treat the others as a batch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from sharded.dispatch.call import Call, Operand, Step, wrap_dim, wrap_dims
from sharded.dispatch.recording import in_terms_of_other_ops
from sharded.dispatch.registry import composite, rule
from sharded.dispatch.steps import by_signature
from sharded.errors import NoRule
from sharded.kernels.modes import unobserved
from sharded.layout import box_shape
from sharded.layout.signatures import OpSignature, Solution, pattern
from sharded.ops.reduction import widened


def along(call: Call, dims: Iterable[int], *, keepdim: bool = True, local: Callable[..., Any] | None = None) -> Step:
    """The op needs `dims` whole, unless `local` deals with their split. It decides their size in the result."""
    input, dims = call.operands["input"], set(dims)
    if len(call.operands) > 1:
        raise NoRule
    labels = pattern(input.ndim)
    in_result = dict.fromkeys(dims, "?" if keepdim else "")
    output = labels if call.writes else pattern(input.ndim, in_result)
    needed = " ".join(f"d{dim}" for dim in dims)

    def stand_in(name: str, operand: Operand) -> Tensor:
        return operand.miniature(full_size=dims)

    if local is None:
        signature = OpSignature({"input": labels}, [output], whole=needed, mutates=call.mutates, saved="?")
        return by_signature(call, signature, rehearse=stand_in)
    signature = OpSignature({"input": labels}, [output], merged=needed, mutates=call.mutates)
    return by_signature(call, signature, lambda solution: local, rehearse=stand_in)


@rule("cumprod cumprod_ cummax cummin logcumsumexp glu sort argsort")
def one_dim(call: Call, input: Operand, dim: Any = -1, *args: Any, **options: Any) -> Step:
    """Along the split dim, these gather the whole tensor. Other dims need no communication."""
    if isinstance(dim, bool):
        raise NoRule
    return along(call, [wrap_dim(dim, input.ndim)])


@rule("kthvalue")
def kthvalue(call: Call, input: Operand, k: int, dim: int = -1, keepdim: bool = False) -> Step:
    """Along the split dim, these gather the whole tensor. Other dims need no communication."""
    return along(call, [wrap_dim(dim, input.ndim)], keepdim=keepdim)


@rule("diff fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft")
def dim_after_a_count(call: Call, input: Operand, n: Any = None, dim: int = -1, *args: Any, **options: Any) -> Step:
    """Along the split dim, these gather the whole tensor. Other dims need no communication."""
    return along(call, [wrap_dim(dim, input.ndim)])


@rule(" ".join(f"fft.{kind}fft2 fft.{kind}fftn" for kind in ("", "i", "r", "ir", "h", "ih")))
def fft_of_several_dims(call: Call, input: Operand, s: Any = None, dim: Any = None, norm: Any = None) -> Step:
    """Along the split dim, these gather the whole tensor. Other dims need no communication."""
    if dim is None and call.op.endswith("2") and "dim" not in call.names:
        dim = -2, -1
    if dim is None:
        return along(call, range(0 if s is None else max(input.ndim - len(s), 0), input.ndim))
    return along(call, wrap_dims(dim, input.ndim))


@rule("fft.fftshift fft.ifftshift")
def fft_shift(call: Call, input: Operand, dim: Any = None) -> Step:
    """Along the split dim, these gather the whole tensor. Other dims need no communication."""
    return along(call, range(input.ndim) if dim is None else wrap_dims(dim, input.ndim) or range(input.ndim))


@rule("flip")
def flip(call: Call, input: Operand, dims: Any, *more: int) -> Step:
    """Along the split dim, these gather the whole tensor. Other dims need no communication."""
    return along(call, wrap_dims([dims, *more] if more else dims, input.ndim))


@rule("flipud fliplr msort")
def fixed_dim(call: Call, input: Operand) -> Step:
    """Along the split dim, these gather the whole tensor. Other dims need no communication."""
    return along(call, [1 if call.op == "fliplr" else 0])


@rule("roll")
def roll(call: Call, input: Operand, shifts: Any, dims: Any = ()) -> Step:
    """Along the split dim, these gather the whole tensor. Other dims need no communication."""
    return along(call, wrap_dims(dims, input.ndim) or range(input.ndim))


@rule("repeat_interleave")
def repeat_interleave(call: Call, input: Operand, repeats: int, dim: int) -> Step:
    """With one count for all elements, this needs no communication. Others gather along the split dim."""
    dim = wrap_dim(dim, input.ndim)
    if type(repeats) is not int or repeats < 1 or dim not in input.layout.split_dims:
        return along(call, [dim])
    slot, shape = call.slot("input"), (*input.shape[: dim + 1], repeats, *input.shape[dim + 1 :])
    if len(call.values) > 3:
        call.rehearse(lambda name, operand: operand.meta())  # torch checks `output_size`

    def step(values: Sequence[Any]) -> Tensor:
        copies = values[slot].unsqueeze(dim + 1).expand(shape).clone(memory_format=torch.contiguous_format)
        return copies.flatten(dim, dim + 1)

    return in_terms_of_other_ops(step)


@rule("F.pad constant_pad_nd")
def pad(call: Call, input: Operand, pad: Any, *args: Any, **options: Any) -> Step:
    """Along the split dim, these gather the whole tensor. Other dims need no communication."""
    return along(call, [input.ndim - 1 - index // 2 for index, width in enumerate(pad) if width])


@rule("tril triu tril_ triu_")
def triangle(call: Call, input: Operand, diagonal: int = 0) -> Step:
    """These need no communication."""
    if len(call.operands) > 1:
        raise NoRule

    def local(solution: Solution) -> Callable[..., Tensor]:
        (row, _), (column, _) = solution.inputs["input"].box(call.group.rank)[-2:]
        return lambda input, *_, **__: call.func(input, diagonal + row - column)

    return by_signature(call, OpSignature({"input": "... i j"}, ["... i j"], mutates=call.mutates), local)


@rule("cumsum cumsum_")
def cumsum(call: Call, input: Operand, dim: int, *, dtype: torch.dtype | None = None) -> Step:
    """Along the split dim, each rank sends the totals of its shard."""
    dim = wrap_dim(dim, input.ndim)
    if dim not in input.layout.split_dims:
        return along(call, [dim])
    result_dtype, subgroup = call.rehearse()[0].dtype, call.across(input.layout, dim)
    group, spans = subgroup.group, subgroup.spans(input.layout, dim)
    earlier = [rank for rank, span in enumerate(spans) if span < spans[group.rank]]

    def local(input: Tensor, *_: Any, **__: Any) -> Tensor:
        x = input.to(result_dtype).to(widened(result_dtype))
        before = group.stack(x.sum(dim, keepdim=True), call.op)[earlier].sum(0)
        result = (x.cumsum(dim) + before).to(result_dtype)
        return input.copy_(result) if call.writes else result

    return by_signature(call, OpSignature({"input": "..."}, ["..."], mutates=call.mutates), lambda solution: local)


@rule("topk")
def topk(call: Call, input: Operand, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Step:
    """Along the split dim, each rank sends its best k + 1 values. On the CPU, rows with ties there are gathered."""
    dim = wrap_dim(dim, input.ndim)
    if dim not in input.layout.split_dims or not isinstance(k, int):
        return along(call, [dim])
    subgroup = call.across(input.layout, dim)
    group, spans = subgroup.group, subgroup.spans(input.layout, dim)
    counts = [min(k + 1, length) for length in box_shape(spans)]
    slots = tuple((sum(counts[:rank]), sum(counts[: rank + 1])) for rank in range(group.size))

    @unobserved
    def local(input: Tensor, *_: Any, **__: Any) -> Any:
        values, indices = input.topk(counts[group.rank], dim, largest)
        indices = group.all_gather(indices + spans[group.rank][0], dim, slots, call.op)
        values, picked = group.all_gather(values, dim, slots, call.op).topk(min(k + 1, sum(counts)), dim, largest)
        best = values.narrow(dim, 0, k).clone(), indices.gather(dim, picked.narrow(dim, 0, k))
        if input.is_cpu:
            ranked = values.movedim(dim, -1)
            ties = (ranked[..., 1:] == ranked[..., :-1]) | (ranked[..., 1:].isnan() & ranked[..., :-1].isnan())
            rows = ties.any(-1) | (not sorted)
            if rows.any():
                whole_rows = group.all_gather(input.movedim(dim, -1)[rows], 1, spans, call.op)
                for result, as_in_torch in zip(best, whole_rows.topk(k, -1, largest, sorted), strict=True):
                    result.movedim(dim, -1)[rows] = as_in_torch
        return best

    return along(call, [dim], local=local)


@composite("F.softmin")
def softmin(func: Any, input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Tensor:
    """This communicates as `softmax` does."""
    return torch.nn.functional.softmax(-input, dim, dtype=dtype)
