"""Every layout of a tensor on a mesh."""

import itertools

import torch

from sharded import Mesh, MeshShardingSpec, ShardedTensor, shard_tensor
from tests.oracle import rank


def every_splits(axes, ndim):
    """Each way to put each of `axes` on a dim or on none, in each order."""
    found = {}
    for order in itertools.permutations(axes):
        for dims in itertools.product(range(-1, ndim), repeat=len(order)):
            splits = {dim: tuple(a for a, on in zip(order, dims, strict=True) if on == dim) for dim in range(ndim)}
            found[tuple(splits.values())] = splits
    return list(found.values())


def every_spec(mesh, ndim, pending=()):
    axes = [axis for axis in range(len(mesh.shape)) if axis not in pending]
    return [MeshShardingSpec(mesh, splits, pending=pending) for splits in every_splits(axes, ndim)]


def square():
    return Mesh((2, 2), ("dp", "tp"))


def on_square(values, splits, pending=None):
    """With `pending`, the two ranks along that axis hold values + 1 and -1."""
    split = shard_tensor(values, MeshShardingSpec(square(), splits), None)
    if pending is None:
        return split
    second = (rank() // 2, rank() % 2)[pending]
    term = torch.full_like(split.local_tensor(), -1) if second else split.local_tensor() + 1
    return ShardedTensor.from_local(term, MeshShardingSpec(square(), splits, pending=pending))


def every_tensor(values):
    yield from (on_square(values, splits) for splits in every_splits((0, 1), values.ndim))
    for axis in (0, 1) if values.is_floating_point() else ():
        yield from (on_square(values, splits, axis) for splits in every_splits((1 - axis,), values.ndim))
