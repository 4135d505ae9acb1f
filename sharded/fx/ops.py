"""`torch.ops.sharded`: collectives and norms that a graph can hold. Names that start with `_` are the pass's own.

Results are contiguous, and never alias an input. They have their input's dtype, under autocast too.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from sharded.comm import group_of
from sharded.comm.sequence import sequence_norm, token_dim, token_layout
from sharded.comm.transports.slots import resized
from sharded.dispatch.noting import note_plain
from sharded.errors import ShapeError
from sharded.fx.library import define, group_named, process_group
from sharded.kernels.norm import Norm, add_norm
from sharded.layout import Layout, Span, chunk_sizes
from sharded.layout.grid import Grid
from sharded.layout.spans import end_to_end
from sharded.ops.norm import validated_norm


def piece_shape(shape: Sequence[Any], dim: int, group_name: str) -> list[Any]:
    """This rank's part of `shape`, as `chunk_sizes` cuts it. Symbolic sizes stay symbolic."""
    group = process_group(group_name)
    length = shape[dim]
    full_chunk = (length + group.size() - 1) // group.size()
    piece = list(shape)
    if group.rank() == 0:
        piece[dim] = full_chunk
    else:
        remaining = length - group.rank() * full_chunk
        piece[dim] = torch.sym_max(0, torch.sym_min(full_chunk, remaining))
    return piece


@lru_cache(maxsize=1024)
def _spans(length: int, ranks: int) -> tuple[Span, ...]:
    return tuple(end_to_end(chunk_sizes(length, ranks)))


def _checked_dim(x: Tensor, dim: int) -> int:
    if not -x.ndim <= dim < x.ndim:
        raise IndexError(f"dim {dim} is out of range for a tensor of {x.ndim} dims")
    return dim % x.ndim


def _all_reduce(x: Tensor, group_name: str) -> Tensor:
    """Sums a tensor over the ranks of a process group.

    Args:
        x: This rank's term of the sum. It has the same shape and dtype on every rank.
        group_name: The `group_name` of a process group. All of its ranks must make the call.

    Returns:
        The sum, as a new tensor on every rank.

    Example:
        >>> x = torch.tensor([1.0, 10.0]) * (dist.get_rank() + 1)  # on 2 ranks
        >>> torch.ops.sharded.all_reduce(x, dist.group.WORLD.group_name).tolist()
        [3.0, 30.0]
    """
    total = group_named(group_name).reduce(x, "all_reduce")
    return total.detach()  # autograd would forbid writes to it, if it is a view of a buffer


def _reduce_scatter(x: Tensor, dim: int, group_name: str) -> Tensor:
    """Sums a tensor over the ranks of a process group, and gives each rank one chunk of the sum.

    Args:
        x: This rank's term of the sum. It has the same shape and dtype on every rank.
        dim: The dim to cut. It is cut as ChunkShardingSpec cuts, so the last ranks may get less, or nothing.
        group_name: The `group_name` of a process group. All of its ranks must make the call.

    Returns:
        This rank's chunk of the sum, as a new tensor.

    Example:
        >>> x = torch.tensor([1.0, 2.0, 3.0])  # on each of 2 ranks
        >>> chunk = torch.ops.sharded.reduce_scatter(x, 0, dist.group.WORLD.group_name)
        >>> chunk.tolist() == ([2.0, 4.0] if dist.get_rank() == 0 else [6.0])
        True
    """
    group = group_named(group_name)
    dim = _checked_dim(x, dim)
    return group.reduce(x, "reduce_scatter", dim, _spans(x.shape[dim], group.size)).detach()


def _gather_tokens(x: Tensor, dim: int, size: int, group_name: str) -> Tensor:
    """As `all_gather`, for shapes that are known to fit, so that the ranks need not compare them."""
    group = group_named(group_name)
    return group.all_gather(x, dim, _spans(size, group.size), "all_gather").detach()


def _all_gather(x: Tensor, dim: int, size: int, group_name: str) -> Tensor:
    """Joins the chunks of a tensor that the ranks of a process group hold.

    The ranks first compare their shapes, so that all of them raise if one is wrong.

    Args:
        x: This rank's chunk, as `reduce_scatter` cuts it.
        dim: The dim along which to join the chunks.
        size: The length of that dim in the result.
        group_name: The `group_name` of a process group. All of its ranks must make the call.

    Returns:
        The whole tensor, as a new tensor on every rank.

    Example:
        >>> chunk = torch.tensor([1, 2] if dist.get_rank() == 0 else [3])  # on 2 ranks
        >>> torch.ops.sharded.all_gather(chunk, 0, 3, dist.group.WORLD.group_name).tolist()
        [1, 2, 3]
    """
    group = group_named(group_name)

    def check() -> tuple[int, dict[str, Any]]:  # a wrong `size` may show on one rank alone
        index = _checked_dim(x, dim)
        lengths = chunk_sizes(size, group.size)
        if size < 0 or x.shape[index] != lengths[group.rank]:
            raise ShapeError(
                f"all_gather: size {size} lies on the ranks as {lengths}, but rank {group.rank} has {x.shape[index]}"
            )
        return index, {"dim": index, "shape": list(resized(x.shape, index, size)), "dtype": str(x.dtype)}

    agreed_dim = group.run_and_agree("all_gather", check)
    return _gather_tokens(x, agreed_dim, size, group_name)


def _fake_gather(x: Tensor, dim: int, size: int, group_name: str) -> Tensor:
    return x.new_empty(resized(x.shape, _checked_dim(x, dim), size))


def _slice_tokens(x: Tensor, dim: int, size: int, group_name: str) -> Tensor:
    """Copies this rank's tokens out of a residual that every rank holds whole."""
    if x.shape[dim] != size:
        raise ShapeError(f"the residual has {x.shape[dim]} tokens and the sum {size}, but they were traced as equal")
    group = process_group(group_name)
    note_plain(group_of(group), "add", "the residual", x)
    start, stop = _spans(size, group.size())[group.rank()]
    return x.narrow(dim, start, stop - start).clone(memory_format=torch.contiguous_format)


def _empty_in_order(x: Tensor, order: list[int]) -> Tensor:
    """An empty tensor like `x`, whose dims lie in memory in the given order, the outermost first."""
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)


def _checked_rms_norm(x: Tensor, weight: Tensor | None, eps: float | None) -> Norm:
    row_shape = x.shape[-1:] if weight is None else weight.shape
    norm = validated_norm(x, False, row_shape, weight, None, eps)
    return norm._replace(dtype=None)  # these ops keep their input's dtype under autocast


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float | None) -> Tensor:
    """Computes RMSNorm over the last dims of a plain tensor. It doesn't communicate.

    Args:
        x: The tensor to normalise.
        weight: The scale. The norm covers as many of the last dims as it has, or the last dim if it is None.
        eps: What is added to the mean square. None stands for the default of `torch.nn.functional.rms_norm`.

    Returns:
        A new tensor with the shape and dtype of `x`.

    Example:
        >>> x = torch.tensor([[2.0, -2.0]])
        >>> torch.ops.sharded.rms_norm(x, torch.tensor([1.0, 10.0]), 0.0).tolist()
        [[1.0, -10.0]]
    """
    return _add_rms_norm2(x, None, weight, eps)[0]


def _offset_rms_norm(x: Tensor, weight: Tensor, eps: float | None, offset: float) -> Tensor:
    """As `rms_norm`, with `weight + offset` as the scale."""
    return add_norm(x, None, _checked_rms_norm(x, weight, eps)._replace(weight_offset=offset))[0].contiguous()


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float | None) -> Tensor:
    """Adds two plain tensors, and computes RMSNorm over the last dims of their sum. It doesn't communicate.

    Args:
        x: The first addend.
        residual: The second addend. The two broadcast and promote as they do in `x + residual`.
        weight: The scale. The norm covers as many of the last dims as it has, or the last dim if it is None.
        eps: What is added to the mean square. None stands for the default of `torch.nn.functional.rms_norm`.

    Returns:
        The norm of `x + residual`, as a new tensor.

    Example:
        >>> x, residual = torch.tensor([[1.0, -3.0]]), torch.ones(1, 2)
        >>> torch.ops.sharded.add_rms_norm(x, residual, None, 0.0).tolist()
        [[1.0, -1.0]]
    """
    return _add_rms_norm2(x, residual, weight, eps)[0]


def _add_rms_norm2(x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float | None) -> tuple:
    """Computes what `add_rms_norm` does, and also returns the sum, which is the next layer's residual.

    Args:
        x: The first addend.
        residual: The second addend. The two broadcast and promote as they do in `x + residual`.
        weight: The scale. The norm covers as many of the last dims as it has, or the last dim if it is None.
        eps: What is added to the mean square. None stands for the default of `torch.nn.functional.rms_norm`.

    Returns:
        Two new tensors: the norm of `x + residual`, and that sum.

    Example:
        >>> x, residual = torch.tensor([[1.0, -3.0]]), torch.ones(1, 2)
        >>> normed, total = torch.ops.sharded.add_rms_norm2(x, residual, None, 0.0)
        >>> normed.tolist(), total.tolist()
        ([[1.0, -1.0]], [[2.0, -2.0]])
    """
    if residual is not None and (residual.shape, residual.dtype, residual.device) != (x.shape, x.dtype, x.device):
        x = x + residual  # torch's broadcasting and promotion, unfused
        residual = None
    normed, total = add_norm(x, residual, _checked_rms_norm(x, weight, eps))
    return normed.contiguous(), total.contiguous()


def _fake_add_rms_norm2(x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float | None) -> tuple:
    total = x if residual is None else x + residual
    if weight is not None and total.shape[-weight.ndim :] != weight.shape:
        raise ShapeError(f"weight has shape {list(weight.shape)}, but the input has {list(total.shape)}")
    return total.new_empty(total.shape), total.new_empty(total.shape)


@lru_cache(maxsize=1024)
def _layouts(grid: Grid, shape: Sequence[int], dims: int) -> tuple[Layout, Layout]:
    """The layout of a pending sum, and that of its tokens once they are scattered."""
    pending = Layout(grid, shape, pending=(0,))
    return pending, token_layout(pending, dims, min_tokens=0)


def sum_and_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    centered: bool,
    dims: int,
    gather: bool,
    group_name: str,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Runs reduce-scatter, add, norm and perhaps all-gather. Returns the norm, and this rank's tokens of the sum."""
    group = group_named(group_name)
    source, rows = _layouts(group.grid, x.shape, dims)
    if residual is not None and (residual.shape != rows.local_shape(group.rank) or residual.dtype is not x.dtype):
        raise ShapeError(f"the residual no longer fits the sum of {list(x.shape)} in {x.dtype}: trace the model again")
    norm = validated_norm(x, centered, x.shape[-dims:], weight, bias, eps)._replace(
        dtype=None, weight_offset=weight_offset
    )
    op = "layer_norm" if centered else "rms_norm"
    normed, total = sequence_norm(group, x, source, rows, residual, norm, gather, op)
    return normed.detach(), total.detach()


def _noted_sum_and_norm(x: Tensor, residual: Tensor | None, *others: Any) -> tuple[Tensor, Tensor]:
    """A model's graph runs `sum_and_norm` itself, since it compares its weights when it starts."""
    weight, bias, _, centered, _, _, group_name, *_ = others
    for name, tensor in ("the weight", weight), ("the bias", bias):
        note_plain(group_named(group_name), "layer_norm" if centered else "rms_norm", name, tensor)
    return sum_and_norm(x, residual, *others)


def _fake_reduce_scatter_norm(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    dims, gather, group_name = others[5:8]
    piece = piece_shape(x.shape, token_dim(x.ndim, dims), group_name)
    return x.new_empty(x.shape if gather else piece), x.new_empty(piece)


PIECES = "(Tensor x, int dim, SymInt size, str group_name) -> Tensor"
SCATTER = "(Tensor x, int dim, str group_name) -> Tensor"
SUM_AND_NORM = (
    "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float? eps, bool centered, int dims, bool gather, "
    "str group_name, float weight_offset=0.) -> (Tensor, Tensor)"
)
_ADD_NORM = "(Tensor x, Tensor residual, Tensor? weight, float? eps)"

all_reduce = define(
    "all_reduce", "(Tensor x, str group_name) -> Tensor", _all_reduce, lambda x, group_name: x.new_empty(x.shape)
)
reduce_scatter = define(
    "reduce_scatter",
    SCATTER,
    _reduce_scatter,
    lambda x, dim, group_name: x.new_empty(piece_shape(x.shape, _checked_dim(x, dim), group_name)),
)
all_gather = define("all_gather", PIECES, _all_gather, _fake_gather)
rms_norm = define(
    "rms_norm",
    "(Tensor x, Tensor? weight, float? eps) -> Tensor",
    _rms_norm,
    lambda x, weight, eps: _fake_add_rms_norm2(x, None, weight, eps)[0],
)
add_rms_norm = define(
    "add_rms_norm",
    f"{_ADD_NORM} -> Tensor",
    _add_rms_norm,
    lambda *args: _fake_add_rms_norm2(*args)[0],
)
add_rms_norm2 = define("add_rms_norm2", f"{_ADD_NORM} -> (Tensor, Tensor)", _add_rms_norm2, _fake_add_rms_norm2)

offset_rms_norm = define(
    "_offset_rms_norm",
    "(Tensor x, Tensor weight, float? eps, float offset) -> Tensor",
    _offset_rms_norm,
    lambda x, *others: x.new_empty(x.shape),
)
slice_tokens = define(
    "_slice_tokens",
    PIECES,
    _slice_tokens,
    lambda x, dim, size, group_name: x.new_empty(piece_shape(resized(x.shape, dim, size), dim, group_name)),
)
gather_tokens = define("_gather_tokens", PIECES, _gather_tokens, _fake_gather)
restride = define(
    "_restride",
    "(Tensor x, int[] order) -> Tensor",
    lambda x, order: _empty_in_order(x, order).copy_(x),
    _empty_in_order,
)
reduce_scatter_norm = define(
    "_reduce_scatter_norm",
    SUM_AND_NORM,
    _noted_sum_and_norm,
    _fake_reduce_scatter_norm,
)
