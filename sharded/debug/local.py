"""Gives a layout to the plain local tensors that a block passes between its column layers and its row layer."""

from typing import Any

from torch import Tensor, nn

from sharded.layout import Split
from sharded.nn.layers import ColumnParallelLinear, ParallelLinear
from sharded.nn.norms import LayerNorm, RMSNorm
from sharded.nn.splits import layout_along
from sharded.tensor.form import Form
from sharded.tensor.sharded_tensor import ShardedTensor, wrap


class LocalOutputs:
    """Must see the output of every module, in order. The layers themselves show hooks ShardedTensors."""

    def __init__(self, model: nn.Module) -> None:
        blocks: list[Any] = [each.forward for each in model.modules() if hasattr(each.forward, "is_local")]
        self._blocks = {edge.layer: block for block in blocks for edge in block.edges}
        self._column: ColumnParallelLinear | None = None  # the last to run, until its row layer has

    def placed(self, module: nn.Module, output: Tensor) -> Tensor | None:
        """`output` as a ShardedTensor if it is local, or None if it is local in a way that is not known."""
        if isinstance(module, ParallelLinear):
            self._column = module if isinstance(module, ColumnParallelLinear) else None
        block = self._blocks.get(self._column)
        if isinstance(output, ShardedTensor) or not (self._column and block and block.is_local):
            return output
        group, split, dim = block.boundary.group, block.edges[-1].layer._features, output.ndim - 1
        if isinstance(module, RMSNorm | LayerNorm):  # of each head, as [..., heads, size]
            split, dim = _in_units(self._column._features, output.shape[-1]), dim - 1
        elif isinstance(module, nn.Dropout) and block.own_heads:  # of [batch, heads, queries, keys]
            split, dim = _in_units(split, split.length // block.own_heads.count), 1
        size = split.sizes[group.rank]
        if dim < 0 or size not in (0, output.shape[dim]):
            return None
        local = output.detach().narrow(dim, 0, size)  # a rank that owns no head computes one, which the row layer drops
        return wrap(local.contiguous(), Form(group, layout_along(group, local.shape, dim, split)))


def _in_units(split: Split, unit: int) -> Split:
    held = [[(start // unit, stop // unit) for start, stop in spans] for spans in split.held]
    return Split.from_segments(split.axes, held, split.length // unit)
