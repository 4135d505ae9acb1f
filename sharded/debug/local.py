"""Gives a layout to the plain local tensors that a block passes from its column layers to its row layer."""

from torch import Tensor, nn

from sharded.nn.layers import ColumnParallelLinear, RowParallelLinear
from sharded.nn.norms import LayerNorm, RMSNorm
from sharded.nn.pieced import pieced
from sharded.nn.pieces import Pieces
from sharded.tensor.sharded_tensor import ShardedTensor


class LocalOutputs:
    """Must see the output of every module, in order."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._rows = {each._block: each._share.pieces for each in modules if isinstance(each, RowParallelLinear)}
        self._head_sizes = {child: getattr(each, "head_dim", 0) for each in modules for child in each.children()}
        self._column: ColumnParallelLinear | None = None  # the last to run, until its row layer has

    def placed(self, module: nn.Module, output: Tensor) -> Tensor | None:
        """`output` as a ShardedTensor if it is local, or None if it is local in a way that is not known."""
        if isinstance(module, ColumnParallelLinear | RowParallelLinear):
            self._column = module if isinstance(module, ColumnParallelLinear) else None
        column = self._column
        if isinstance(output, ShardedTensor) or not (column and column._block and column._block.local):
            return output
        features, row = column._share.pieces, self._rows.get(column._block)
        if module is column:
            return _as_sharded(output, features, output.ndim - 1)
        if isinstance(module, RMSNorm | LayerNorm):  # of each head, as [..., heads, size]
            return _as_sharded(output, _in_units(features, output.shape[-1]), output.ndim - 2)
        if row and isinstance(module, nn.Dropout) and self._head_sizes[module]:  # of [batch, heads, queries, keys]
            return _as_sharded(output, _in_units(row, self._head_sizes[module]), 1)
        return row and _as_sharded(output, row, output.ndim - 1)  # type: ignore[return-value]


def _in_units(pieces: Pieces, unit: int) -> Pieces:
    spans = tuple(tuple((start // unit, stop // unit) for start, stop in held) for held in pieces.spans)
    return Pieces(pieces.group, pieces.length // unit, spans)


def _as_sharded(local: Tensor, pieces: Pieces, dim: int) -> Tensor | None:
    size = pieces.sizes[pieces.group.rank]
    if dim < 0 or size not in (0, local.shape[dim]):
        return None
    local = local.detach().narrow(dim, 0, size)  # a rank that owns no head computes one, which the row layer drops
    return pieces.packed(local, dim) if pieces.is_split else pieced(local, pieces, dim)
