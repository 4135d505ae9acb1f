"""Dispatch modes, activation checkpointing, offloading and hooks give torch's results on split tensors."""

from contextlib import nullcontext  # noqa
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from sharded.dispatch.cache import step_cache
from sharded import ShardedTensor
import io
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from tests.oracle import communicates, assert_matches
from tests.oracle import (
    assert_gradients_as_in_torch,
    layouts,
    leaf,
    shard,
    whole,
    without_fallback,
)
from tests.oracle import assert_gradient_matches
from tests.ranks import GLOO, on_ranks

aten = torch.ops.aten


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not aten.detach.default:  # which selective checkpointing doesn't count
            self.ops.append(func)
        return func(*args, **kwargs or {})


def ids(x):
    return torch.arange(x.shape[0]).flip(0)


# Each takes a split [4, 6] and a plain [6, 6].
PROGRAMS = {
    "pointwise": lambda x, w: x.sigmoid().sin(),
    "constant": lambda x, w: x * x.detach().sigmoid().softmax(1).cumsum(0).sigmoid(),
    "products": lambda x, w: (F.linear(x, w).sigmoid() @ w).sin() * x,
    "softmax": lambda x, w: x.softmax(0).log_softmax(1).sigmoid(),
    "norms": lambda x, w: F.rms_norm(F.layer_norm(x @ w + x, [6], w[0]), [6], w[1]).sigmoid(),
    "constant norm": lambda x, w: x * F.layer_norm(x.detach() @ w.detach() + x.detach(), [6]),
    "views": lambda x, w: x.reshape(-1).sigmoid().view(6, 4).T[1:].sin(),
    "index": lambda x, w: x[ids(x)].sigmoid() * F.embedding(ids(x), x) + x.topk(2, 0).values.sum(),
    "sort": lambda x, w: x.sort(0).values.sigmoid() * x.cumsum(1),
    "reductions": lambda x, w: x.sigmoid() * x.amax(0) + x.var(1, keepdim=True) + F.cross_entropy(x, ids(x)),
    "attention": lambda x, w: F.scaled_dot_product_attention(*[x.view(1, 1, 4, 6).sigmoid()] * 3, is_causal=True),
    "groups": lambda x, w: F.group_norm(x, 2, w[0]).sigmoid() * x.argmax(1, keepdim=True),
    "gathered": lambda x, w: whole(x.sigmoid()).sin() @ w,
}
POLICIES = {
    "sigmoid": [aten.sigmoid.default],
    "products": [aten.mm.default, aten.addmm.default, aten.bmm.default],
    "everything": lambda context, op, *args, **kwargs: True,
    "writes": lambda context, op, *args, **kwargs: op._schema.is_mutable or op.namespace == "c10d",
}


def selective(function, policy):
    """Plain tensors go without, since some of torch's own ops can't take every policy."""
    contexts = partial(create_selective_checkpoint_contexts, policy)
    checkpointed = partial(checkpoint, function, use_reentrant=False, context_fn=contexts)
    return lambda x, *others: (checkpointed if isinstance(x, ShardedTensor) else function)(x, *others)


@on_ranks(2, 3)
def test_selective_checkpointing_of_a_tensor_as_small_as_a_stand_in():
    for x in layouts(torch.randn(2, 2)):
        step_cache.clear()
        assert_gradients_as_in_torch(selective(lambda t: t.sigmoid().sin(), POLICIES["sigmoid"]), [x])


@pytest.mark.slow
@on_ranks(3, GLOO)
def test_a_mode_sees_the_same_ops_with_a_cold_cache_and_none_that_writes():
    for name, program in PROGRAMS.items():
        for dim in 0, 1:
            x, w, logs = leaf(shard(torch.randn(4, 6), dim)), torch.randn(6, 6, requires_grad=True), [Log(), Log()]
            step_cache.clear()
            for log in logs:
                with log:
                    program(x, w)
            assert logs[0].ops == logs[1].ops, (name, dim)
            unskippable = [op for op in logs[0].ops if op._schema.is_mutable or op.namespace != "aten"]
            assert not unskippable, (name, dim, unskippable)


@pytest.mark.slow
@on_ranks(3, GLOO, policy=POLICIES)
def test_selective_checkpointing_with_any_policy(policy):
    for name, program in PROGRAMS.items():
        for dim in 0, 1:
            step_cache.clear()
            try:
                inputs = [shard(torch.randn(4, 6), dim), torch.randn(6, 6)]
                assert_gradients_as_in_torch(selective(program, POLICIES[policy]), inputs, rtol=1e-4, atol=1e-4)
            except Exception as error:
                raise AssertionError(f"{name}, split on dim {dim}: {error}") from error


@on_ranks(3)
def test_a_flop_counter_counts_this_ranks_products_once():
    x, w = leaf(shard(torch.randn(7, 6), 0)), torch.randn(6, 5, requires_grad=True)
    step_cache.clear()
    with without_fallback(), FlopCounterMode(display=False) as counter:
        (x @ w).sigmoid().sum().backward()
    assert counter.get_total_flops() == 3 * 2 * len(x.local_tensor()) * 6 * 5


def checkpointed(function):
    return partial(checkpoint, function, use_reentrant=False)


def to_file(tensor):
    torch.save(tensor, file := io.BytesIO())
    return file.getvalue()


OFFLOADING = {
    "pinned": lambda: save_on_cpu(pin_memory=True),
    "unpinned": save_on_cpu,
    "to a file": lambda: saved_tensors_hooks(to_file, lambda saved: torch.load(io.BytesIO(saved))),
}


def assert_offloads(hooks, program):
    def offloaded(*args):
        with hooks():
            return program(*args)

    for dim in 0, 1:
        assert_gradients_as_in_torch(
            offloaded, [shard(torch.randn(4, 6), dim), torch.randn(6, 6)], rtol=1e-4, atol=1e-4
        )


@on_ranks(3, 4)
def test_offloading_round_a_checkpoint():
    assert_offloads(OFFLOADING["pinned"], checkpointed(PROGRAMS["products"]))


@pytest.mark.slow
@on_ranks(3, hooks=OFFLOADING)
def test_offloading(hooks):
    for program in PROGRAMS.values():
        assert_offloads(OFFLOADING[hooks], program)
        assert_offloads(OFFLOADING[hooks], checkpointed(program))


@on_ranks(3)
def test_a_checkpoint_finds_a_pending_sum_as_it_first_did():
    """A norm would let the sum keep its value, split by token."""
    programs = [
        checkpointed(lambda t, w: t.relu() @ w + F.layer_norm(t, [6])),
        checkpointed(lambda t, w: (t * 2).relu() @ w + F.layer_norm(t, [6])),
        lambda t, w: checkpointed(lambda t, w: t.relu() @ w)(t, w) + F.layer_norm(t, [6]),
        selective(lambda t, w: F.layer_norm(t, [6]).sigmoid() @ w + t, POLICIES["everything"]),
    ]
    for program in programs:
        inputs = [shard(torch.randn(17, 6), 1), torch.randn(6, 6)]
        assert_gradients_as_in_torch(lambda x, w: program(x @ w, w), inputs, rtol=1e-4, atol=1e-4)  # noqa: B023


@on_ranks(3)
def test_a_checkpoint_repeats_its_dropout():
    def program(x, w):
        return F.dropout(F.dropout(x, 0.3) @ w, 0.4).sigmoid() * F.dropout(x)

    def seeded(run, *args):
        torch.manual_seed(1)
        return run(*args)

    for run in checkpointed(program), selective(program, POLICIES["products"]):
        for dim in 0, 1:
            inputs = [shard(torch.randn(4, 6), dim), torch.randn(6, 6)]
            assert_gradients_as_in_torch(partial(seeded, run), inputs, rtol=1e-4, atol=1e-4)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor, plain):
        ctx.save_for_backward(x, plain)
        ctx.factor = factor
        return x * plain * factor

    @staticmethod
    def backward(ctx, gradient):
        x, plain = ctx.saved_tensors
        return gradient * plain * ctx.factor, None, gradient * x * ctx.factor


@on_ranks()
def test_a_users_function_gives_plain_operands_plain_gradients():
    def with_a_slice_written(x, w):
        plain = w * 1
        plain[1:3] = w[:2].sin()
        plain.register_hook(lambda gradient: seen.append(type(gradient)))
        return Product.apply(x, 2, plain)

    seen = []
    for x in layouts(torch.randn(4, 6)):
        assert_gradients_as_in_torch(with_a_slice_written, [x, torch.randn(4, 6)])
        assert_gradients_as_in_torch(lambda x, w: Product.apply(x, 2, w), [x, torch.randn(4, 6)])
    assert set(seen) == {torch.Tensor}


@on_ranks(3)
def test_a_users_function_leaves_split_gradients_where_they_are():
    x, plain = leaf(shard(torch.randn(4, 6), 1)), torch.randn(4, 6)
    result = Product.apply(Product.apply(x.sin().t().t(), 2, plain), 3, plain)
    with communicates():
        result.backward(torch.ones_like(result))
    assert_matches(x.grad, whole(x).detach().cos() * plain * plain * 6)


@pytest.mark.slow
@on_ranks(3, family=["llama", "gemma2"])
def test_selective_checkpointing_of_a_model(family):
    from tests.models.models import FAMILIES, padded_batch, with_twin

    batch = padded_batch(2, 17)
    for policy in "products", "everything":
        model, reference = with_twin(FAMILIES[family]().train())
        contexts = partial(create_selective_checkpoint_contexts, POLICIES[policy])
        model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
        step_cache.clear()
        for each in model, reference:
            each(**batch, labels=batch["input_ids"], use_cache=False).loss.backward()
        for pair in zip(model.parameters(), reference.parameters(), strict=True):
            assert_gradient_matches(*pair, rtol=1e-3, atol=1e-3)
