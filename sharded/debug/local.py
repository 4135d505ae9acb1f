"""Gives a layout to the plain local tensors that a block passes from its column layers to its row layer."""

from torch import Tensor, nn

from sharded.comm import Group
from sharded.layout import Split
from sharded.nn.layers import ColumnParallelLinear, RowParallelLinear
from sharded.nn.norms import LayerNorm, RMSNorm
from sharded.nn.splits import layout_along
from sharded.tensor.form import Form
from sharded.tensor.sharded_tensor import ShardedTensor, wrap


class LocalOutputs:
    """Must see the output of every module, in order."""

    def __init__(self, model: nn.Module) -> None:
        self._rows = {
            each._block: each._share.features for each in model.modules() if isinstance(each, RowParallelLinear)
        }
        self._column: ColumnParallelLinear | None = None  # the last to run, until its row layer has

    def placed(self, module: nn.Module, output: Tensor) -> Tensor | None:
        """`output` as a ShardedTensor if it is local, or None if it is local in a way that is not known."""
        if isinstance(module, ColumnParallelLinear | RowParallelLinear):
            self._column = module if isinstance(module, ColumnParallelLinear) else None
        column = self._column
        if isinstance(output, ShardedTensor) or not (column and column._block and column._block.local):
            return output
        group, features = column._share.group, column._share.features
        if module is column:
            return _as_sharded(group, output, features, output.ndim - 1)
        if isinstance(module, RMSNorm | LayerNorm):  # of each head, as [..., heads, size]
            return _as_sharded(group, output, _in_units(features, output.shape[-1]), output.ndim - 2)
        row = self._rows.get(column._block)
        if row is None:
            return None
        head_size = column._block.head_sizes.get(module)
        if isinstance(module, nn.Dropout) and head_size:  # of [batch, heads, queries, keys]
            return _as_sharded(group, output, _in_units(row, head_size), 1)
        return _as_sharded(group, output, row, output.ndim - 1)


def _in_units(split: Split, unit: int) -> Split:
    held = [[(start // unit, stop // unit) for start, stop in spans] for spans in split.held]
    return Split.from_segments(split.axes, held, split.length // unit)


def _as_sharded(group: Group, local: Tensor, split: Split, dim: int) -> Tensor | None:
    size = split.sizes[group.rank]
    if dim < 0 or size not in (0, local.shape[dim]):
        return None
    local = local.detach().narrow(dim, 0, size)  # a rank that owns no head computes one, which the row layer drops
    return wrap(local.contiguous(), Form(group, layout_along(group, local.shape, dim, split)))
