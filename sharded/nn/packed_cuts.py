"""Cuts and joins packed matrices without unpacking them.

A cut through a block makes all blocks smaller, and repeats their scales. So any cut is right, and one between blocks
costs nothing. Only views, copies and joins are used, which suits tensors that are plain, meta or still in a file.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from sharded.kernels.packed import Packed, per_byte
from sharded.layout import Layout

_FINEST_CUT = 32  # the kernels work on this many neighbours at once


class CannotStayPacked(ValueError):
    pass


def parts_of(packed: Packed) -> list[Tensor]:
    return [packed.values, packed.scale] + ([] if packed.zeros is None else [packed.zeros])


def with_parts(packed: Packed, parts: Iterable[Tensor]) -> Packed:
    values, scale, *zeros = parts
    return Packed(values, scale, zeros[0] if zeros else None, packed.code, packed.block_rows, packed.block_columns)


def mapped(packed: Packed, function: Callable[[Tensor], Tensor]) -> Packed:
    return with_parts(packed, map(function, parts_of(packed)))


def blocks_of(packed: Packed) -> tuple[int, ...]:
    """For each dim, how many indices share a scale."""
    return (*[1] * (packed.values.ndim - 2), packed.block_rows, packed.block_columns)


def blocks_in(length: int, block: int) -> int:
    return -(-length // block)


def repeated(tensor: Tensor, times: int, dim: int) -> Tensor:
    """As `repeat_interleave`, which would read all of a tensor that is in a file."""
    shape = tensor.shape
    wider = tensor.unsqueeze(dim + 1).expand(*shape[: dim + 1], times, *shape[dim + 1 :])
    return wider.reshape(*shape[:dim], shape[dim] * times, *shape[dim + 1 :])


def with_block(packed: Packed, dim: int, block: int) -> Packed:
    """The same matrix with other blocks along `dim`. Only blocks that were cut from larger ones may grow again."""
    old, length = blocks_of(packed)[dim], packed.shape[dim]
    if block == old:
        return packed
    step = block if old >= length else math.gcd(old, block)

    def resampled(by_block: Tensor) -> Tensor:
        fine = repeated(by_block, blocks_in(min(old, length), step), dim).narrow(dim, 0, blocks_in(length, step))
        return fine[(slice(None),) * dim + (slice(None, None, block // step),)].contiguous()

    packed = with_parts(packed, [packed.values, *map(resampled, parts_of(packed)[1:])])
    return packed._replace(block_columns=block) if dim == len(packed.shape) - 1 else packed._replace(block_rows=block)


def with_blocks(packed: Packed, blocks: Sequence[int]) -> Packed:
    """As `with_block`, for its rows and its columns."""
    ndim = packed.values.ndim
    return with_block(with_block(packed, ndim - 2, blocks[-2]), ndim - 1, blocks[-1])


def ready_for_cuts(packed: Packed, dim: int, cuts: Iterable[int]) -> Packed:
    """Afterwards, a dim with several blocks has all `cuts` between blocks."""
    length, block = packed.shape[dim], blocks_of(packed)[dim]
    inner = [cut for cut in cuts if cut < length]
    if any(cut % _steps(packed, dim)[0] for cut in inner):
        raise CannotStayPacked(f"a 4-bit weight of shape {list(packed.shape)} can't be cut inside a byte, at {inner}")
    return packed if block >= length else with_block(packed, dim, math.gcd(block, *inner))


def _steps(packed: Packed, dim: int) -> list[int]:
    """For each part, how many indices of `dim` one of its own stands for."""
    of_values = per_byte(packed.code) if dim == len(packed.shape) - 1 else 1
    return [of_values] + [blocks_of(packed)[dim]] * (len(parts_of(packed)) - 1)


def narrowed(packed: Packed, dim: int, start: int, stop: int) -> Packed:
    packed = ready_for_cuts(packed, dim, [start])
    if stop % _steps(packed, dim)[0] or start >= stop:
        raise CannotStayPacked("the piece is empty, or ends inside a byte")
    spans = [(start // step, blocks_in(stop, step)) for step in _steps(packed, dim)]
    parts = (part.narrow(dim, low, high - low) for part, (low, high) in zip(parts_of(packed), spans, strict=True))
    return with_parts(packed, parts)


def joined(pieces: Sequence[Packed], dim: int) -> Packed:
    """As `torch.cat`."""
    if len({(each.code, each.scale.dtype, each.zeros is None) for each in pieces}) > 1:
        raise CannotStayPacked("the pieces are quantised in different ways")
    ndim = len(pieces[0].shape)
    for inner in ndim - 2, ndim - 1:
        blocks = [blocks_of(each)[inner] for each in pieces]
        lengths = [each.shape[inner] for each in pieces[:-1]] if inner == dim else []
        pieces = [with_block(each, inner, math.gcd(*blocks, *lengths)) for each in pieces]
    return with_parts(pieces[0], (torch.cat(parts, dim) for parts in zip(*map(parts_of, pieces), strict=True)))


def laid_out(packed: Packed, layout: Layout) -> tuple[Packed, list[Layout]]:
    """The matrix, ready to be split as `layout` says, and the layouts of its parts."""
    splits = [(dim, split) for dim, split in enumerate(layout.splits) if split]
    for dim, split in splits:
        packed = ready_for_cuts(packed, dim, [cut for spans in split.held for span in spans for cut in span])
    layouts = [Layout(layout.grid, part.shape) for part in parts_of(packed)]
    for dim, split in splits:
        for index, step in enumerate(_steps(packed, dim)):
            if not index or step == 1 or step < packed.shape[dim]:  # else all ranks need its one scale
                held = [[(blocks_in(low, step), blocks_in(high, step)) for low, high in each] for each in split.held]
                layouts[index] = layouts[index].with_split(dim, split.with_held(held, layouts[index].shape[dim]))
    return packed, layouts


def best_unit(packed: Packed, length: int, ranks: int) -> int:
    """At which multiples to cut a dim, so that the busiest rank holds least.

    Finer cuts are more even, but repeat scales. It is the same for both dims, so that a column layer's outputs
    lie as a row layer's inputs do.
    """
    largest = max(
        (block for block, size in zip(blocks_of(packed), packed.shape, strict=True) if block < size), default=1
    )
    if largest == 1:
        return _FINEST_CUT
    units = [math.lcm(largest, per_byte(packed.code))]
    while units[-1] % (2 * _FINEST_CUT) == 0:
        units.append(units[-1] // 2)
    share_of_scales = sum(each.nbytes for each in parts_of(packed)[1:]) / packed.values.nbytes
    return min(units, key=lambda unit: blocks_in(length, unit * ranks) * (unit + share_of_scales * largest))
