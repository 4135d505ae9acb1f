"""Compiled code on ShardedTensors gives eager mode's results, gradients, collectives, aliases and errors."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import sharded
from sharded import ChunkShardingSpec, ReplicatedTensor, ShardedTensor
from sharded.errors import DifferentInputs, ShapeError
from tests.oracle import assert_matches, even, leaf, pending, rank, shard, whole, world
from tests.ranks import GLOO, PURE_TORCH, exhaustive_except, on_cpus, on_ranks, slow_except


def compiled(function, backend="aot_eager", fullgraph=True):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=fullgraph, backend=backend)


def outcome(function, inputs):
    """The results, the gradients of a loss on them, and the collectives."""
    torch.manual_seed(1)
    inputs = [leaf(each) for each in inputs]
    with sharded.trace() as traced:
        results = function(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        wholes = [whole(each) for each in results]
        sum(each.square().sum() for each in wholes).backward()
    gradients = [each.grad for each in inputs if each.grad is not None]
    kinds = [type(each) for each in (*results, *gradients)]
    return [*wholes, *map(whole, gradients)], kinds, [(event.kind, event.bytes) for event in traced.events]


def assert_as_eager(function, *inputs, backend="aot_eager"):
    values, *others = outcome(compiled(function, backend), inputs)
    eager_values, *eager_others = outcome(function, inputs)
    torch.testing.assert_close(values, eager_values, rtol=1e-4, atol=1e-4)
    assert others == eager_others
    return values


def chain(x, plain):
    y = F.layer_norm(x, [5], plain[0]).softmax(-1).view(1, -1, 5)
    return torch.bmm(y, y.transpose(1, 2)) * 2 + 1


def views(x, plain):
    y = x * plain
    return y, y.t(), x[1:], y.sum(), whole(y)


def residual_norm(x, plain):
    total = plain[:, :4] + x @ plain.T
    return F.rms_norm(total, [4], plain[1, :4]), total


def writes(x, plain):
    y = x.clone()
    y[1] = plain[0]
    return y.mul_(plain)


def draws(x, plain):
    return F.dropout(x * plain, 0.5) + F.dropout(plain, 0.5) + torch.randn_like(x)


def indices(x, plain):
    return x.index_select(0, torch.tensor([1, 3])), F.cross_entropy(x * plain, torch.arange(4))


def methods(x, plain):
    return x.view(x.shape[0], x.ndim - 1, -1).flatten(1).clamp(plain, x.max()) + x.max(plain) + x.new_ones(5)


def joins(x, plain):
    """The backward pass of `min` takes views of a gradient that lies at an offset on most ranks."""
    return torch.cat([x, plain], 1)[:, 1::2], torch.stack([x, x * 2]).sum(0)[[0, 2]], x.min(1).values


FUNCTIONS = {each.__name__: each for each in (joins, chain, views, residual_norm, writes, draws, indices, methods)}


@on_ranks(3, PURE_TORCH, GLOO, name=slow_except(FUNCTIONS, "chain", "residual_norm"))
def test_one_graph_gives_what_plain_torch_gives_with_eager_modes_collectives(name):
    """On 3 ranks, 4 rows leave the last one none, and 5 columns are uneven."""
    x, plain = torch.randn(2, 4, 5)
    for dim in 0, 1:
        found = assert_as_eager(FUNCTIONS[name], shard(x, dim), plain)
        torch.testing.assert_close(found, outcome(FUNCTIONS[name], [x, plain])[0], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@on_cpus(3, name=exhaustive_except(FUNCTIONS, "residual_norm"))
def test_inductor(name):
    assert_as_eager(FUNCTIONS[name], shard(torch.randn(4, 5), 1), torch.randn(4, 5), backend="inductor")


@pytest.mark.slow
@pytest.mark.exhaustive
@on_cpus(3)
def test_inductor_keeps_the_order_of_independent_collectives_also_with_a_warm_cache():
    """To save memory, it would sort this backward pass in another way on the rank without elements."""

    def function(x, weight, bias):
        shares = F.layer_norm(x, [7]).softmax(1)
        return (shares @ weight + bias).sum(1).tanh(), shares.transpose(0, 1) * 2

    for _ in range(2):
        assert_as_eager(function, shard(torch.randn(2, 2, 7), 1), torch.randn(7, 4), torch.randn(4), backend="inductor")


@pytest.mark.slow
@on_ranks(4)
def test_on_a_mesh():
    mesh = sharded.Mesh((2, 2))
    x, target = (sharded.MeshShardingSpec(mesh, splits) for splits in ({0: 0, 1: 1}, {1: (1, 0)}))

    def function(x, plain):
        return chain(x, plain), (x * plain).redistribute(target)

    assert_as_eager(function, shard(torch.randn(4, 5), x), torch.randn(4, 5))


@pytest.mark.slow
@on_ranks(3)
def test_the_functions_that_take_specs_and_groups():
    rows, ranks = even(0), list(range(world()))

    def function(x, plain):
        moved = (x * 2).redistribute(ChunkShardingSpec(0, ranks)) + sharded.ones(rows, 4, 5)
        normed, total = sharded.add_rms_norm(ShardedTensor.from_partial(plain * 2), moved, plain[0], 1e-5, gather=True)
        return normed, total, ShardedTensor.from_local(moved.local_tensor().sin(), rows)

    assert_as_eager(function, shard(torch.randn(4, 5), 1), torch.randn(4, 5))


@pytest.mark.slow
@on_ranks(3, source=[None, 1])
def test_a_graph_shards_a_tensor_as_another_is(source):
    def function(x, plain):
        own = plain if source is None else plain + (rank() - source)
        return x * sharded.shard_tensor(own, (x * 2).sharding_spec(), src_rank=source)

    for dim in 0, 1:
        inputs = shard(torch.randn(2, 5), dim), torch.randn(2, 5)
        found, expected = (outcome(each, inputs)[:2] for each in (compiled(function), function))
        torch.testing.assert_close(found[0], expected[0])
        assert found[1] == expected[1]
    if source is not None:
        with pytest.raises(DifferentInputs, match="shard_tensor"):
            compiled(function)(inputs[0], inputs[1].requires_grad_(rank() == source))


@pytest.mark.slow
@on_ranks(2)
def test_a_graph_follows_its_specs_layouts_and_shapes():
    spec, function = even(0), compiled(lambda x, plain, spec: (x + plain).redistribute(spec))
    for dim, target, length in (0, 1, 4), (0, 0, 4), (1, 0, 4), (1, 0, 7), (1, 0, 3):
        x, plain, spec.dim = torch.randn(length, 4), torch.randn(length, 4), target
        found = function(shard(x, dim), plain, spec)
        assert found.sharding_spec().dim == target
        assert_matches(found, x + plain)


@on_ranks(2)
def test_replicated_tensors_keep_their_mark():
    def function(x, given, plain):
        made = ReplicatedTensor(plain)
        return F.layer_norm(x, [5], given * 2) + made, given * made, given * plain

    x, given, plain = torch.randn(4, 5), torch.randn(5), torch.randn(5)
    found = compiled(function)(shard(x, 1), ReplicatedTensor(given), plain)
    assert list(map(type, found)) == [ShardedTensor, ReplicatedTensor, torch.Tensor] and found[1].validate()
    assert_matches(found[0], F.layer_norm(x, [5], given * 2) + plain)


@on_cpus(3, differs=slow_except(["an input", "a draw", "a number"], "an input"))
def test_ranks_whose_plain_operands_differ_all_raise(differs):
    x, plain = shard(torch.randn(4, 5), 0), torch.randn(4, 5) + (differs == "an input") * rank()
    number = 2 + (differs == "a number") * rank()
    function = compiled(lambda x, plain: (x * (plain + torch.rand(5)) * number).sum(0))
    torch.manual_seed((differs == "a draw") * rank())
    with pytest.raises(ValueError, match="differs between ranks"):
        function(x, plain)


@on_cpus(2)
def test_leaves_share_no_gradient_with_each_other_or_with_the_caller():
    a, b, c = (leaf(shard(torch.randn(4, 5), 0)) for _ in range(3))
    function, given = compiled(lambda a, b, c: (a + b + 1, c * 2)), shard(torch.ones(4, 5), 0)
    for _ in range(3):
        torch.autograd.backward(function(a, b, c), [given, given])
    for found, expected in (a.grad, 3), (b.grad, 3), (c.grad, 6), (given, 1):
        assert_matches(found, torch.full((4, 5), float(expected)))


@on_cpus(2, is_written=slow_except([False, True], False))
def test_a_graph_without_collectives_leaves_its_notes_to_the_next(is_written):
    def function(x, plain):
        product = x * plain
        if is_written:
            plain.zero_()
        return product

    with pytest.raises(ValueError, match="differs between ranks"):
        compiled(function)(shard(torch.randn(4, 5), 0), torch.randn(5) + rank()).full_tensor()


@on_cpus(2)
def test_one_rank_may_compile_again_or_run_eagerly():
    x, plain = torch.randn(2, 4, 5)
    function, split = compiled(chain), shard(x, 1).requires_grad_() * 1
    assert_matches(function(split, plain), chain(x, plain))
    if rank():
        torch.compiler.reset()
    assert_matches(function(split, plain), chain(x, plain))
    assert_matches((chain if rank() else function)(split, plain), chain(x, plain))


@pytest.mark.slow
@on_cpus(2)
def test_a_bad_index_on_one_rank_raises_on_all():
    x, function = torch.randn(4, 5), compiled(lambda x, index: x.gather(1, index))
    good, bad = torch.tensor([[0], [1], [2], [4]]), torch.tensor([[0], [1], [2], [5]])
    with pytest.raises((IndexError, sharded.CollectiveError), match="out of range"):
        function(shard(x, 0), shard(bad, 0))
    assert_matches(function(shard(x, 0), shard(good, 0)), x.gather(1, good))


@on_cpus(2)
def test_returned_views_and_snapshots_stay_tied_to_their_bases():
    values = torch.randn(4, 4)
    x = shard(values, 0)
    view, snapshot, own = compiled(lambda x: (x.t()[1:], x.diagonal(), x.local_tensor()))(x)
    with pytest.raises(sharded.ShardingError, match="read-only snapshot"):
        snapshot.zero_()
    view.mul_(2)
    own.add_(1)
    values.t()[1:].mul_(2)
    assert_matches(x, values + 1)
    with pytest.raises(sharded.ShardingError, match="has been written since"):
        snapshot.full_tensor()


@pytest.mark.slow
@on_cpus(2)
def test_a_write_to_an_input_reaches_all_that_depends_on_it():
    values, (term, total) = torch.randn(32, 4), pending(32, 4, owned=True)
    x, function = shard(values, 0), compiled(lambda x, other: x.mul_(2) + other)
    deferred, snapshot = x + term, x.diagonal()
    assert_matches(function(x, shard(values, 0)), values * 3)
    assert_matches(deferred, values + total)
    with pytest.raises(sharded.ShardingError, match="has been written since"):
        snapshot.full_tensor()
    assert_matches(function(x, x.view(32, 4)), values * 8)  # the same graph, whose other input is now an alias
    assert_matches(function(term, x), total * 2 + values * 4)
    assert_matches(term, total * 2)


@pytest.mark.slow
@on_cpus(2)
def test_a_write_to_an_input_that_needs_a_gradient():
    def function(x, plain):
        y = x * 1
        write(y, plain)
        return y

    x, plain = torch.randn(2, 4, 5)
    write = torch.Tensor.mul_
    expected = outcome(function, [x, plain])[0]
    write = compiled(lambda y, plain: y.mul_(plain).sum())
    torch.testing.assert_close(outcome(function, [shard(x, 0), plain])[0], expected)


@pytest.mark.slow
@on_ranks(3)
def test_a_deferred_add_crosses_graph_breaks_and_is_still_fused():
    def function(x, plain):
        total = plain[:, :4].contiguous() + x @ plain[:4].T
        torch._dynamo.graph_break()
        return F.rms_norm(total, [4])

    inputs, counter = [shard(torch.randn(20, 5), 1), torch.randn(20, 5)], CompileCounterWithBackend("aot_eager")
    found, expected = outcome(compiled(function, counter, fullgraph=False), inputs), outcome(function, inputs)
    torch.testing.assert_close(found[0], expected[0], rtol=1e-4, atol=1e-4)
    assert counter.frame_count == 2 and found[2][:2] == expected[2][:2]


@pytest.mark.slow
@on_cpus(2)
def test_what_no_graph_can_hold_breaks_it_and_errors_keep_their_type():
    def function(x, plain):
        y = sharded.shard_tensor(plain, even(1)) + x
        return y[y > y.mean().item()].sum() + type(x).max(x, plain) + x.reshard(even(1))

    x, plain = torch.randn(2, 4, 5)
    assert_matches(compiled(function, fullgraph=False)(shard(x, 0), plain), whole(function(shard(x, 0), plain)))
    with pytest.raises(ShapeError):
        compiled(lambda x: x @ x, fullgraph=False)(shard(x, 0))


def hooked_view(x, plain):
    (view := (x * plain).t()).register_hook(lambda gradient: gradient * 3)
    return view


def view_whose_index_is_written(x, plain):
    position = torch.tensor(1)
    column = x[:, position]
    position += 1
    return column


def shard_that_is_transposed(x, plain):
    own = (x * 2).local_tensor()[:]
    own.t_()
    return own


def checkpointed_draws(x, plain):
    return checkpoint(lambda x, plain: F.dropout(x * plain).softmax(0).sin(), x, plain, use_reentrant=False)


TRAPS = {
    each.__name__: each
    for each in (hooked_view, view_whose_index_is_written, shard_that_is_transposed, checkpointed_draws)
}


@pytest.mark.slow
@on_cpus(3, name=TRAPS)
def test_what_happens_to_a_value_after_it_is_made_counts(name):
    inputs = [shard(torch.randn(4, 5), 0), torch.randn(4, 5)]
    found, expected = (outcome(each, inputs)[:2] for each in (compiled(TRAPS[name], fullgraph=False), TRAPS[name]))
    torch.testing.assert_close(found[0], expected[0])
    assert found[1] == expected[1]


@pytest.mark.slow
@on_cpus(2)
def test_an_optimizers_step():
    values, gradient = torch.randn(2, 4, 5)
    ours, theirs = torch.nn.Parameter(shard(values, 0)), torch.nn.Parameter(values.clone())
    ours.grad, theirs.grad = shard(gradient, 0), gradient
    steps = compiled(torch.optim.AdamW([ours], 0.1).step, fullgraph=False), torch.optim.AdamW([theirs], 0.1).step
    for step in steps * 2:
        step()
    assert_matches(ours.detach(), theirs.detach())


class Squaring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


@pytest.mark.slow
@on_cpus(3)
def test_a_users_function_may_communicate():
    assert_as_eager(lambda x, plain: Squaring.apply(x @ plain.T), shard(torch.randn(4, 5), 1), torch.randn(3, 5))


@pytest.mark.slow
@on_cpus(3, dim=[0, 1])
def test_filling_with_a_tensor(dim):
    def function(x, value):
        return x.index_fill(1, torch.tensor([0, 4, 0]), value)

    x, value = torch.randn(2, 5), torch.tensor(2.0)
    found = assert_as_eager(function, shard(x, dim), value)
    torch.testing.assert_close(found, outcome(function, [x, value])[0])


@pytest.mark.slow
@on_cpus(2)
def test_a_graph_whose_backward_pass_cannot_be_traced_still_runs():
    def function(x, value):
        return (x * 2).index_fill_(1, torch.tensor([0, 2]), value)  # whose backward pass may count the positions

    inputs = [shard(torch.randn(4, 5), 0), torch.tensor(2.0)]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "a graph runs eagerly")
        found = outcome(compiled(function, fullgraph=False), inputs)
    torch.testing.assert_close(found[0], outcome(function, inputs)[0])
