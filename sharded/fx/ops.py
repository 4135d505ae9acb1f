"""`torch.ops.sharded`: collectives and norms that a graph can hold. Names that start with `_` are the pass's own.

Results are contiguous, and never alias an input. They have their input's dtype, under autocast too.
`torch.library.custom_op` would import Dynamo, and costs more a call.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sharded import compat
from sharded.comm import group_of
from sharded.comm.sequence import sequence_norm, token_layout
from sharded.comm.settings import CHECKING
from sharded.comm.transports.slots import resized
from sharded.errors import ShapeError
from sharded.kernels.norm import Norm, add_norm
from sharded.layout import Layout, Span, chunk_sizes
from sharded.layout.grid import Grid
from sharded.ops.norm import validated_norm
from sharded.tensor.agreement import assert_replicated
from sharded.tensor.autograd import refuse_backward

_library = torch.library.Library("sharded", "DEF")


def process_group(name: str) -> dist.ProcessGroup:
    try:
        return compat.resolve_process_group(name)
    except RuntimeError:
        raise ValueError(f"this rank is in no process group named {name!r}: pass a group's `group_name`") from None


def piece_shape(shape: Sequence[Any], dim: int, group_name: str) -> list[Any]:
    """This rank's part of `shape`, as `chunk_sizes` cuts it. Symbolic sizes stay symbolic."""
    group, piece = process_group(group_name), list(shape)
    full = (shape[dim] + group.size() - 1) // group.size()
    piece[dim] = torch.sym_max(0, torch.sym_min(full, shape[dim] - group.rank() * full)) if group.rank() else full
    return piece


@lru_cache(maxsize=1024)
def _spans(length: int, ranks: int) -> tuple[Span, ...]:
    return tuple(pairwise(accumulate(chunk_sizes(length, ranks), initial=0)))


def _checked_dim(x: Tensor, dim: int) -> int:
    if not -x.ndim <= dim < x.ndim:
        raise IndexError(f"dim {dim} is out of range for a tensor of {x.ndim} dims")
    return dim % x.ndim


def _register(name: str, signature: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sharded::{name}", fake, lib=_library)
    return getattr(torch.ops.sharded, name).default


# Compilers trace the backward pass ahead of time, so the refusal is an op, which raises only when it is run.
_no_gradient = _register(
    "_no_gradient",
    "(Tensor gradient, SymInt[] shape, str op) -> Tensor",
    lambda gradient, shape, op: refuse_backward(op),
    lambda gradient, shape, op: gradient.new_empty(shape),
)


def _define(name: str, signature: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    def note_shapes(ctx: Any, inputs: tuple, output: Any) -> None:
        ctx.shapes = [each.shape if isinstance(each, Tensor) else None for each in inputs]

    def backward(ctx: Any, gradient: Tensor, *others: Tensor) -> tuple:
        pairs = zip(ctx.shapes, ctx.needs_input_grad, strict=True)
        return tuple(_no_gradient(gradient, shape, name.lstrip("_")) if needed else None for shape, needed in pairs)

    op = _register(name, signature, real, fake)
    torch.library.register_autograd(op, backward, setup_context=note_shapes, lib=_library)
    return op


def _all_reduce(x: Tensor, group_name: str) -> Tensor:
    total = group_of(process_group(group_name)).reduce(x, "all_reduce")
    return total.detach()  # autograd would forbid writes to it, if it is a view of a buffer


def _reduce_scatter(x: Tensor, dim: int, group_name: str) -> Tensor:
    group, dim = group_of(process_group(group_name)), _checked_dim(x, dim)
    return group.reduce(x, "reduce_scatter", dim, _spans(x.shape[dim], group.size)).detach()


def _gather_tokens(x: Tensor, dim: int, size: int, group_name: str) -> Tensor:
    group = group_of(process_group(group_name))
    return group.all_gather(x, dim, _spans(size, group.size), "all_gather").detach()


def _all_gather(x: Tensor, dim: int, size: int, group_name: str) -> Tensor:
    group = group_of(process_group(group_name))

    def check() -> tuple[int, dict[str, Any]]:  # a wrong `size` may show on one rank alone
        index = _checked_dim(x, dim)
        lengths = chunk_sizes(size, group.size)
        if size < 0 or x.shape[index] != lengths[group.rank]:
            raise ShapeError(
                f"all_gather: size {size} lies on the ranks as {lengths}, but rank {group.rank} has {x.shape[index]}"
            )
        return index, {"dim": index, "shape": list(resized(x.shape, index, size)), "dtype": str(x.dtype)}

    return _gather_tokens(x, group.run_and_agree("all_gather", check), size, group_name)


def _fake_gather(x: Tensor, dim: int, size: int, group_name: str) -> Tensor:
    return x.new_empty(resized(x.shape, _checked_dim(x, dim), size))


def _slice_tokens(x: Tensor, dim: int, size: int, group_name: str) -> Tensor:
    if x.shape[dim] != size:
        raise ShapeError(f"the residual has {x.shape[dim]} tokens and the sum {size}, but they were traced as equal")
    group = process_group(group_name)
    if CHECKING:
        assert_replicated(group_of(group), "add", [("the residual", x)])
    start, stop = _spans(size, group.size())[group.rank()]
    return x.narrow(dim, start, stop - start).clone(memory_format=torch.contiguous_format)


def _empty_in_order(x: Tensor, order: list[int]) -> Tensor:
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)


def _rms(x: Tensor, weight: Tensor | None, eps: float | None) -> Norm:
    return validated_norm(x, False, x.shape[-1:] if weight is None else weight.shape, weight, None, eps)._replace(
        dtype=None
    )


def _add_rms_norm2(x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float | None) -> tuple:
    if residual is not None and (residual.shape, residual.dtype, residual.device) != (x.shape, x.dtype, x.device):
        x, residual = x + residual, None  # torch's broadcasting and promotion, unfused
    normed, total = add_norm(x, residual, _rms(x, weight, eps))
    return normed.contiguous(), total if total.is_contiguous() else total.contiguous()


def _fake_add_rms_norm2(x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float | None) -> tuple:
    total = x if residual is None else x + residual
    if weight is not None and total.shape[-weight.ndim :] != weight.shape:
        raise ShapeError(f"weight has shape {list(weight.shape)}, but the input has {list(total.shape)}")
    return total.new_empty(total.shape), total.new_empty(total.shape)


@lru_cache(maxsize=1024)
def _layouts(mesh: Grid, shape: Sequence[int], dims: int) -> tuple[Layout, Layout]:
    pending = Layout(mesh, shape, pending=(0,))
    return pending, token_layout(pending, dims, min_tokens=0)


def _reduce_scatter_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    centered: bool,
    dims: int,
    gather: bool,
    group_name: str,
) -> tuple[Tensor, Tensor]:
    group = group_of(process_group(group_name))
    source, rows = _layouts(group.grid, x.shape, dims)
    if residual is not None and (residual.shape != rows.local_shape(group.rank) or residual.dtype is not x.dtype):
        raise ShapeError(f"the residual no longer fits the sum of {list(x.shape)} in {x.dtype}: trace the model again")
    norm = validated_norm(x, centered, x.shape[-dims:], weight, bias, eps)._replace(dtype=None)
    op = "layer_norm" if centered else "rms_norm"
    if CHECKING:
        assert_replicated(group, op, [("the weight", weight), ("the bias", bias)])
    normed, total = sequence_norm(group, x, source, rows, residual, norm, gather, op)
    return normed.detach(), total.detach()


def _fake_reduce_scatter_norm(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    dims, gather, group_name = others[-3:]
    piece = piece_shape(x.shape, min(1, x.ndim - dims - 1), group_name)
    return x.new_empty(x.shape if gather else piece), x.new_empty(piece)


_PIECES = "(Tensor x, int dim, SymInt size, str group_name) -> Tensor"
_ADD_NORM = "(Tensor x, Tensor residual, Tensor? weight, float? eps)"

all_reduce = _define(
    "all_reduce", "(Tensor x, str group_name) -> Tensor", _all_reduce, lambda x, group_name: x.new_empty(x.shape)
)
reduce_scatter = _define(
    "reduce_scatter",
    "(Tensor x, int dim, str group_name) -> Tensor",
    _reduce_scatter,
    lambda x, dim, group_name: x.new_empty(piece_shape(x.shape, _checked_dim(x, dim), group_name)),
)
all_gather = _define("all_gather", _PIECES, _all_gather, _fake_gather)
rms_norm = _define(
    "rms_norm",
    "(Tensor x, Tensor? weight, float? eps) -> Tensor",
    lambda x, weight, eps: _add_rms_norm2(x, None, weight, eps)[0],
    lambda x, weight, eps: _fake_add_rms_norm2(x, None, weight, eps)[0],
)
add_rms_norm = _define(
    "add_rms_norm",
    f"{_ADD_NORM} -> Tensor",
    lambda *args: _add_rms_norm2(*args)[0],
    lambda *args: _fake_add_rms_norm2(*args)[0],
)
add_rms_norm2 = _define("add_rms_norm2", f"{_ADD_NORM} -> (Tensor, Tensor)", _add_rms_norm2, _fake_add_rms_norm2)

slice_tokens = _define(
    "_slice_tokens",
    _PIECES,
    _slice_tokens,
    lambda x, dim, size, group_name: x.new_empty(piece_shape(resized(x.shape, dim, size), dim, group_name)),
)
gather_tokens = _define("_gather_tokens", _PIECES, _gather_tokens, _fake_gather)
restride = _define(
    "_restride",
    "(Tensor x, int[] order) -> Tensor",
    lambda x, order: _empty_in_order(x, order).copy_(x),
    _empty_in_order,
)
reduce_scatter_norm = _define(
    "_reduce_scatter_norm",
    "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float? eps, bool centered, int dims, bool gather, "
    "str group_name) -> (Tensor, Tensor)",
    _reduce_scatter_norm,
    _fake_reduce_scatter_norm,
)
