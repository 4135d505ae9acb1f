"""The aten ops whose results stay packed. Transformers' loader and writer use those that cut and join.

Each raises `CannotStayPacked` for arguments that it doesn't take.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sharded.nn import packed_cuts as cuts

aten = torch.ops.aten
Weight = Any  # a PackedWeight, whose module imports this one


def _each_part(function: Callable[[Tensor], Tensor]) -> Callable[..., Weight]:
    return lambda weight, **_: weight.like(cuts.mapped(weight.packed, function))


def _converted(weight: Weight, *, dtype: Any = None, device: Any = None, **_: Any) -> Weight:
    dtype, device = dtype or weight.dtype, device or weight.device
    if not dtype.is_floating_point or dtype.itemsize == 1:
        raise cuts.CannotStayPacked
    return weight.like(cuts.mapped(weight.packed, lambda part: part.to(device, copy=True)), dtype=dtype)


def _copy(target: Any, source: Any, non_blocking: bool = False) -> Weight:
    """As when a model loads its own state dict, or its twin's."""
    are_packed = hasattr(target, "packing") and hasattr(source, "packing")
    if not are_packed or _kind(target) != _kind(source):
        raise cuts.CannotStayPacked
    for part, new in zip(cuts.parts_of(target.packed), cuts.parts_of(source.packed), strict=True):
        part.copy_(new)
    target.packing = target.packing._replace(tables=source.packing.tables)
    return target


def _kind(weight: Weight) -> tuple:
    parts = [(each.shape, each.dtype) for each in cuts.parts_of(weight.packed)]
    return weight.packing.code, cuts.blocks_of(weight.packed), weight.packing.is_transposed, parts


def _stored_dim(weight: Any, dim: int) -> int:
    """Of the packed matrix, which must be whole."""
    if not hasattr(weight, "packing") or weight.packing.form:
        raise cuts.CannotStayPacked
    dim, ndim = dim % weight.ndim, weight.ndim
    return 2 * ndim - 3 - dim if weight.packing.is_transposed and dim >= ndim - 2 else dim


def _transposed(weight: Weight, first: int = 0, second: int = 1) -> Weight:
    if {first % weight.ndim, second % weight.ndim} != {weight.ndim - 2, weight.ndim - 1}:
        raise cuts.CannotStayPacked
    return weight.like(weight.packed, is_transposed=not weight.packing.is_transposed)


def _permuted(weight: Weight, dims: Sequence[int]) -> Weight:
    if list(dims) != [*range(weight.ndim - 2), weight.ndim - 1, weight.ndim - 2]:
        raise cuts.CannotStayPacked
    return _transposed(weight, -2, -1)


def _on_stack(name: str, extra_dims: int = 0) -> Callable[..., Weight]:
    """For a method that takes a dim, if that is one before the matrices'."""

    def run(weight: Any, dim: int, *others: Any) -> Weight:
        _stored_dim(weight, 0)
        if (dim := dim % (weight.ndim + extra_dims)) >= weight.ndim + extra_dims - 2:
            raise cuts.CannotStayPacked
        return weight.like(cuts.mapped(weight.packed, lambda part: getattr(part, name)(dim, *others)))

    return run


def _sliced(weight: Weight, dim: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> Weight:
    span = range(weight.shape[dim])[start:stop]
    if step != 1:
        raise cuts.CannotStayPacked
    return weight.like(cuts.narrowed(weight.packed, _stored_dim(weight, dim), span.start, span.stop), tables=None)


def _split(weight: Weight, sizes: Any, dim: int = 0) -> list[Weight]:
    sizes = [sizes] * cuts.blocks_in(weight.shape[dim], sizes) if isinstance(sizes, int) else sizes
    return [_sliced(weight, dim, sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]


def _joined(weights: Sequence[Any], dim: int = 0) -> Weight:
    dims = {_stored_dim(each, dim) for each in weights}
    if len({(each.dtype, each.packing.is_transposed, each.packing.origin) for each in weights}) > 1:
        raise cuts.CannotStayPacked
    return weights[0].like(cuts.joined([each.packed for each in weights], dims.pop()), tables=None)


def _squeezed(weight: Weight) -> Weight:
    if 1 in weight.shape[1:]:
        raise cuts.CannotStayPacked
    return _squeeze(weight, 0)


_select, _squeeze, _unsqueeze = _on_stack("select"), _on_stack("squeeze"), _on_stack("unsqueeze", 1)
KEEPS_PACKED: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _each_part(lambda part: part),
    aten.alias.default: _each_part(lambda part: part),
    aten.clone.default: _each_part(lambda part: part.clone()),
    aten._to_copy.default: _converted,
    aten.copy_.default: _copy,
    aten.t.default: _transposed,
    aten.transpose.int: _transposed,
    aten.permute.default: _permuted,
    aten.select.int: _select,
    aten.squeeze.dim: _squeeze,
    aten.squeeze.default: _squeezed,
    aten.unsqueeze.default: _unsqueeze,
    aten.unbind.int: lambda weight, dim=0: [_select(weight, dim, index) for index in range(weight.shape[dim])],
    aten.slice.Tensor: _sliced,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.cat.default: _joined,
    aten.stack.default: lambda weights, dim=0: _joined([_unsqueeze(each, dim) for each in weights], dim),
}
