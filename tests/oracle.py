"""Layouts to try, and comparisons with plain torch on the whole tensor."""

import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

from sharded import ChunkShardingSpec, FallbackWarning, ShardedTensor, _shard_tensor, trace
from sharded.tensor.state import form_of, has_segments
from tests.ranks import device


def rank():
    return dist.get_rank()


def world():
    return dist.get_world_size()


def placement(number):
    return (
        f"rank:{number}/cuda:{number % torch.cuda.device_count()}" if device().type == "cuda" else f"rank:{number}/cpu"
    )


def even(dim):
    return ChunkShardingSpec(dim, range(world()))


def specs(shape, dim):
    """In order, shuffled with a negative dim, lopsided with an empty shard, and with all ranks but one left out."""
    length, ranks = shape[dim], list(range(world()))
    yield ChunkShardingSpec(dim, [placement(each) for each in ranks])
    yield ChunkShardingSpec(dim - len(shape), ranks[1:] + ranks[:1])
    if world() > 1:
        first = min(length, 1)
        yield ChunkShardingSpec(dim, ranks[::-1], sizes=[first, *[0] * (world() - 2), length - first])
        yield ChunkShardingSpec(dim, ranks[-1:])


def shard(tensor, spec):
    return _shard_tensor(tensor, even(spec) if isinstance(spec, int) else spec, src_rank=None)


def layouts(tensor, dims=None):
    """`tensor` under every spec of every dim."""
    for dim in range(tensor.ndim) if dims is None else dims:
        for spec in specs(tensor.shape, dim):
            yield shard(tensor, spec)


def pending(*shape, dtype=torch.float32, owned=False):
    """A pending sum and its value. An owned one has a buffer that the caller can't reach, as a row layer's has."""
    terms = torch.randn(world(), *shape).to(dtype)
    wide = terms.to(torch.promote_types(dtype, torch.float32))
    tensor = ShardedTensor.from_partial(terms[rank()].clone())
    return tensor.clone() if owned else tensor, sum(wide[1:], wide[0]).to(dtype)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor


def assert_matches(found, expected, **tolerances):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), (found, expected.shape, expected.dtype)
    torch.testing.assert_close(whole(found), expected, equal_nan=True, **tolerances)
    if isinstance(found, ShardedTensor) and found.ndim and not form_of(found).layout.pending:
        pieces = found.local_shards()
        assert len(pieces) == 1 or (pieces and has_segments(found))
        for piece in pieces:
            box = zip(piece.metadata.shard_offsets, piece.metadata.shard_sizes, strict=True)
            mine = expected[tuple(slice(start, start + size) for start, size in box)]
            torch.testing.assert_close(piece.tensor, mine, equal_nan=True, **tolerances)


def assert_exact(found, expected):
    assert_matches(found, expected, rtol=0, atol=0)


def assert_same_layout(a, b):
    assert a.metadata().shards_metadata == b.metadata().shards_metadata, (a.metadata(), b.metadata())


@contextmanager
def communicates(*kinds):
    """Asserts exactly these collectives; a single rank runs none."""
    with trace() as traced:
        yield traced
    assert [event.kind for event in traced.events] == (list(kinds) if world() > 1 else []), str(traced)


@contextmanager
def refused(error, match=None):
    """Asserts that this rank raises before any data moves."""
    with communicates(), pytest.raises(error, match=match):
        yield


@contextmanager
def without_fallback():
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield


def assert_as_in_torch(op, values, dims=None, **tolerances):
    """Under every layout, and by a rule. `op` may write its input, and may give several tensors."""
    for tensor in layouts(values, dims):
        plain = values.clone()
        with without_fallback():
            found = op(tensor)
        expected = op(plain)
        assert not isinstance(expected, tuple) or type(found) is type(expected)
        for pair in zip(*(each if isinstance(each, tuple) else [each] for each in (found, expected)), strict=True):
            assert_matches(*pair, **tolerances)
        assert_matches(tensor, plain, **tolerances)


@contextmanager
def receives_at_most(size):
    with trace() as traced, without_fallback():
        yield
    assert sum(event.bytes for event in traced.events) <= size, str(traced)


def leaf(tensor):
    return tensor.detach().clone().requires_grad_()


def assert_gradient_matches(found, expected, **tolerances):
    """For two leaves. The first one's gradient must also lie as it does."""
    assert (found.grad is None) == (expected.grad is None)
    if found.grad is not None:
        assert_matches(found.grad, expected.grad, **tolerances)
        if isinstance(found, ShardedTensor) and form_of(found).layout.split_dims:
            assert form_of(found.grad).layout is form_of(found).layout.summed()
        else:
            assert type(found.grad) is torch.Tensor


def assert_gradients_as_in_torch(function, inputs, **tolerances):
    ours, theirs = [leaf(each) for each in inputs], [leaf(whole(each)) for each in inputs]
    found, expected = function(*ours), function(*theirs)
    weights = torch.randn_like(expected)
    for result in found, expected:
        (result * weights).sum().backward()
    assert_matches(found, expected, **tolerances)
    for pair in zip(ours, theirs, strict=True):
        assert_gradient_matches(*pair, **tolerances)
