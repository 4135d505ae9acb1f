"""Random chains of ops, views and writes on random layouts. Every tensor, inputs too, must end as in plain torch."""

import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from sharded import Mesh, MeshShardingSpec, ShardedTensor, ShardingError
from sharded.tensor import state
from tests.oracle import assert_gradient_matches, assert_matches, leaf, rank, shard, specs, world
from tests.ranks import EVERY_WORLD, device, one_is_quick, pool_of
from tools.sweeps.op_sweep import in_segments


def dim_of(x, n):
    return n % max(x.ndim, 1)


def ids(x, n):
    """Distinct positions along a dim."""
    return torch.arange(x.shape[dim_of(x, n)]).flip(0)[::2]


def assign(x, subscript, value):
    x[subscript] = value
    return x


def spec_choices(shape, n):
    """Four ranks form a 2 x 2 mesh."""
    dim, other = n % len(shape), (n + 1) % len(shape)
    if world() < 4:
        return list(specs(shape, dim))
    splits = [{dim: 0, other: 1} if other != dim else {dim: (0, 1)}, {dim: (1, 0)}, {dim: 0}, {dim: 1}]
    return [MeshShardingSpec(Mesh((2, 2)), each) for each in splits] + list(specs(shape, dim))[1:2]


def reshard(x, n):
    if isinstance(x, ShardedTensor) and x.ndim:
        choices = spec_choices(x.shape, n)
        return x.redistribute(choices[n % len(choices)])
    return x.clone(memory_format=torch.contiguous_format)


# Each takes two tensors and a number.
READS = {
    "add": lambda x, y, n: x + y,
    "sub": lambda x, y, n: torch.sub(x, y, alpha=2),
    "mul": lambda x, y, n: x * y,
    "scale": lambda x, y, n: x * 0.5,
    "where": lambda x, y, n: torch.where(x > 0.1234, x, y),
    "matmul": lambda x, y, n: x @ y.transpose(0, -1),
    "sum": lambda x, y, n: x.sum(dim_of(x, n), keepdim=n > 5),
    "amax": lambda x, y, n: x.amax(dim_of(x, n)),
    "cumsum": lambda x, y, n: x.cumsum(dim_of(x, n)),
    "sort": lambda x, y, n: x.sort(dim_of(x, n)).values,
    "softmax": lambda x, y, n: x.softmax(dim_of(x, n)),
    "norm": lambda x, y, n: F.layer_norm(x, x.shape[-1:], eps=0.1),
    "cat": lambda x, y, n: torch.cat([x, x], dim_of(x, n)),
    "stack": lambda x, y, n: torch.stack([x, y], dim_of(x, n)),
    "index_select": lambda x, y, n: x.index_select(dim_of(x, n), ids(x, n)),
    "clone": lambda x, y, n: x.clone(),
    "contiguous": lambda x, y, n: x.contiguous(),
    "redistribute": lambda x, y, n: reshard(x, n),
    "transpose": lambda x, y, n: x.transpose(0, dim_of(x, n)),
    "flatten": lambda x, y, n: x.flatten(dim_of(x, n)),
    "reshape": lambda x, y, n: x.reshape(1 + n % 3, -1),
    "select": lambda x, y, n: x.select(dim_of(x, n), n // 4 - 1),
    "slice": lambda x, y, n: x[(slice(None),) * dim_of(x, n) + (slice(n % 2, None, 1 + n // 6),)],
    "unsqueeze": lambda x, y, n: x.unsqueeze(dim_of(x, n)),
    "squeeze": lambda x, y, n: x.squeeze(),
    "expand": lambda x, y, n: x.unsqueeze(0).expand(2, *x.shape).clone(),
    "chunk": lambda x, y, n: x.chunk(2, dim_of(x, n))[-1],
    "diagonal": lambda x, y, n: x.diagonal(),
}
# A second operand is cloned, because what torch makes of overlapping ones is undefined.
WRITES = {
    "add_": lambda x, y, n: x.add_(y.clone()),
    "mul_": lambda x, y, n: x.mul_(-2),
    "relu_": lambda x, y, n: x.relu_(),
    "copy_": lambda x, y, n: x.copy_(y.clone()),
    "cumsum_": lambda x, y, n: x.cumsum_(dim_of(x, n)),
    "index_fill_": lambda x, y, n: x.index_fill_(dim_of(x, n), ids(x, n), n),
    "set item": lambda x, y, n: assign(x, (..., -1), n),
    "set mask": lambda x, y, n: assign(x, x > 0.1234, -1.0),
    "fill_diagonal_": lambda x, y, n: x.fill_diagonal_(n),
}
OPS = READS | WRITES


def make_input(shape, kind, n):
    terms = torch.randn(world(), *shape, dtype=torch.float64)
    value = terms.sum(0)
    if kind == "plain":
        return value.clone(), value
    if kind == "split":
        return reshard(shard(value, 0), n), value
    if kind in ("fused", "repeated"):
        return in_segments(value, (kind, n % len(shape))), value
    owed = ShardedTensor.from_partial(terms[rank()].clone())
    if world() == 4 and n % 4:
        splits = {n % len(shape): 1 - n % 2} if n % 4 > 1 else {}
        owed = owed.redistribute(MeshShardingSpec(Mesh((2, 2)), splits, pending=n % 2))
    return owed.clone() if kind == "owned" else owed, value


def is_snapshot(tensor):
    return isinstance(tensor, ShardedTensor) and state.is_snapshot(tensor)


def is_outdated(tensor):
    """Whether it is a snapshot that refuses to be read."""
    try:
        _ = is_snapshot(tensor) and state.local_of(tensor)
    except ShardingError:
        return True
    return False


def is_stale(tensor):
    """Autograd refuses a result of `chunk` once its base has been written."""
    try:
        _ = tensor.grad_fn
    except RuntimeError:
        return True
    return False


def compare_gradients(leaves, pairs):
    """Of a loss that has a share of the last tensors and of the first. False if torch alone refuses a write."""
    counted = [pair for pair in (*pairs[-3:], pairs[0]) if pair[1].requires_grad]
    weights = [torch.randn(expected.shape, dtype=expected.dtype) for _, expected in counted]
    found, expected = (sum((pair[at] * w).sum() for pair, w in zip(counted, weights, strict=True)) for at in (0, 1))
    try:
        expected.backward()
    except RuntimeError:
        try:
            found.backward()
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
            return True
        return False
    found.backward()
    for pair in leaves:
        assert_gradient_matches(*pair)
    return True


def saving_copies():
    return torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved)


def run_chain(shape, inputs, steps, gradients=False, around_torch=nullcontext):
    torch.manual_seed(0)
    with warnings.catch_warnings(), device():
        warnings.simplefilter("ignore")
        pairs = [make_input(shape, *each) for each in inputs]
        leaves = [tuple(map(leaf, pair)) for pair in pairs[::2] if gradients]
        for at, pair in enumerate(leaves):  # the second input needs no gradient, unless one is written into it
            pairs[2 * at] = tuple(each.clone() for each in pair)
        for name, first, second, n in steps:
            (x, plain_x), (y, plain_y) = pairs[-1 - first % len(pairs)], pairs[-1 - second % len(pairs)]
            if name in WRITES and is_snapshot(x):
                before = x.full_tensor()
                with pytest.raises(RuntimeError) as caught:
                    x.add_(1)
                is_ours = caught.type is ShardingError  # autograd may refuse first
                caught.match("read-only" if is_ours else "function that returns multiple views")
                assert_matches(x, before)
                continue
            try:
                with around_torch():
                    expected = OPS[name](plain_x, plain_y, n)
            except (RuntimeError, IndexError) as error:
                with pytest.raises(type(error)):
                    OPS[name](x, y, n)
                continue
            pairs.append((OPS[name](x, y, n), expected))
            pairs = [pair for pair in pairs if not is_outdated(pair[0])]
        for found, expected in pairs:
            assert_matches(*((found.detach(), expected.detach()) if is_stale(expected) else (found, expected)))
        if gradients and not compare_gradients(leaves, [pair for pair in pairs if not is_stale(pair[1])]):
            # The documented difference: an op on a joined copy keeps the values that it saw.
            assert around_torch is nullcontext and any(kind in ("fused", "repeated") for kind, _ in inputs)
            run_chain(shape, inputs, steps, gradients, saving_copies)


NUMBER = st.integers(0, 11)


def chains_of(*kinds):
    return given(
        shape=st.lists(st.sampled_from([3, 4, 1, 2, 5, 16]), min_size=1, max_size=3),
        inputs=st.lists(st.tuples(st.sampled_from(kinds), NUMBER), min_size=2, max_size=3),
        steps=st.lists(
            st.tuples(st.sampled_from(sorted(OPS)), st.integers(0, 3), NUMBER, NUMBER), min_size=4, max_size=10
        ),
    )


@pytest.mark.timeout(400)
@pytest.mark.parametrize("world", one_is_quick(*EVERY_WORLD))
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@chains_of("split", "pending", "owned", "plain")
def test_chains(world, shape, inputs, steps):
    pool_of(world).run(run_chain, shape, inputs, steps)


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("world", one_is_quick(2, 3, 4))
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@chains_of("fused", "repeated", "split", "owned")
def test_chains_with_segments(world, shape, inputs, steps):
    pool_of(world).run(run_chain, shape, inputs, steps)


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("world", one_is_quick(2, 3, 4))
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@chains_of("split", "pending", "owned", "plain", "fused", "repeated")
def test_gradients_of_chains(world, shape, inputs, steps):
    pool_of(world).run(run_chain, shape, inputs, steps, True)
