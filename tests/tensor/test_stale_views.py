"""A read through a view shows its base or raises, and nothing takes over memory that a ShardedTensor lacks."""

import copy
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn

import sharded
from sharded import ShardedTensor, ShardingError, Signature
from sharded.tensor import state
from tests.oracle import assert_exact, even, layouts, pending, refused, shard, whole
from tests.ranks import EVERY_WORLD, on_cpus, on_ranks
from tools.sweeps.op_sweep import in_segments

STALE = r"take the view again, or \.clone\(\) it"

VIEWS = {
    "view": lambda x: x.view(-1),
    "view of that": lambda x: x.view(-1)[3:].unsqueeze(0).detach().data,
    "two moves": lambda x: x.view(-1).view(3, 8).t()[::2],
    "reshape": lambda x: x.reshape(8, 3),
    "ravel": torch.ravel,
    "diagonal": lambda x: x.diagonal(),
    "unfold": lambda x: x.unfold(1, 2, 2),
    "as_strided": lambda x: x.as_strided((2, 2), (6, 2)),
    "narrower dtype": lambda x: x.view(torch.int16),
    "same-size dtype": lambda x: x.view(torch.int32),
    "complex": lambda x: torch.view_as_complex(x.view(4, 3, 2)),
    "conj": lambda x: torch.view_as_complex(x.view(4, 3, 2)).conj(),
    "imag": lambda x: torch.view_as_complex(x.view(4, 3, 2)).imag,
    "real": lambda x: x.real,
    "H": lambda x: x.H,
    "adjoint": lambda x: x.adjoint(),
    "einsum": lambda x: torch.einsum("ij->ji", x),
    "meshgrid": lambda x: torch.meshgrid(x[0], x[:, 0], indexing="ij")[0],
    "steps": lambda x: x[::2, 1::2],
    "element": lambda x: x[torch.tensor(1), 2],
    "dropout": lambda x: torch.dropout(x, 0.5, False),
    "positive": lambda x: +x,
    "as_tensor": torch.as_tensor,
    "to": lambda x: x.to(torch.float32).contiguous(),
    "sum_to_size": lambda x: x.sum_to_size(4, 6),
    "aten": lambda x: torch.ops.aten.t(x),
    "copy": copy.copy,
}
WRITES = {
    "add_": lambda x: x.add_(1),
    "a view": lambda x: x[1:].mul_(2),
    "index": lambda x: x.__setitem__(torch.tensor([0, 1]), 7),
    "data": lambda x: x.data.neg_(),
    "out": lambda x: torch.mul(x, 3, out=x),
    "foreach": lambda x: torch._foreach_add_([x], 1),
    "no rule": lambda x: x.fill_diagonal_(9),
}


def assert_shows_base_or_raises(x, take, write, name):
    plain = whole(x)
    found, expected = take(x), take(plain)
    assert_exact(found.clone(), expected.clone())
    write(x), write(plain)
    try:
        value = whole(found)
    except ShardingError as error:
        assert "take the view again" in str(error), name
    else:
        assert torch.equal(value, expected), name
    assert_exact(take(x).clone(), expected.clone())


@on_ranks(*EVERY_WORLD[1:])
def test_every_read_of_a_stale_snapshot_raises():
    x = shard(torch.zeros(4, 6), 1)
    v = x.view(-1)
    reads = [torch.sum, torch.neg, ShardedTensor.full_tensor, ShardedTensor.local_tensor, copy.deepcopy]
    reads += [lambda v: v[0], lambda v: torch.cat([v, v]), lambda v: torch._foreach_neg([v])]
    for read in reads:  # so that native code knows the steps
        read(v)
    x.add_(1)
    for read in reads:
        with refused(ShardingError, STALE):
            read(v)
    assert (v.shape, v.dtype, v.ndim) == ((24,), torch.float32, 1) and "24" in repr(v)
    assert x.view(-1).sum() == 24


@pytest.mark.slow
@on_ranks(3, inference=[False, True])
def test_any_view_after_any_write(inference):
    with torch.inference_mode() if inference else nullcontext(), warnings.catch_warnings():
        warnings.simplefilter("ignore", sharded.FallbackWarning)
        values = torch.randn(4, 6)
        for name, take in VIEWS.items():
            fused = [in_segments(values, (kind, 1)) for kind in ("fused", "repeated")]
            for x in shard(values, 0), shard(values, 1), *fused, pending(4, 6, owned=True)[0]:
                assert_shows_base_or_raises(x, take, WRITES["add_"], (name, x))
        for name, write in WRITES.items():
            for x in layouts(values, [1]):
                assert_shows_base_or_raises(x, VIEWS["view"], write, (name, x))


@on_ranks(3, inference=[False, True])
def test_a_write_through_the_shard(inference):
    with torch.inference_mode() if inference else nullcontext():
        for is_taken_first in False, True:
            x = shard(torch.zeros(4, 6), 1)
            local = x.local_tensor() if is_taken_first else None
            v = x.view(-1)
            local = local if is_taken_first else x.local_tensor()
            assert v.sum() == 0
            local += 1
            with refused(ShardingError, STALE):
                v.sum()


@on_ranks(3, inference=[False, True])
def test_views_that_resharding_has_parted_from_their_base(inference):
    with torch.inference_mode() if inference else nullcontext():
        values = torch.randn(4, 6)
        x = shard(values, 1)
        views = [x.t(), x.detach(), x.view(-1), x[1:].reshard(even(0))]
        x.reshard(even(0)).reshard(even(1))
        for view, expected in zip(views, [values.t(), values, values.view(-1), values[1:]], strict=True):
            assert_exact(-view, -expected)
        x.add_(1)
        for view in views:
            with refused(ShardingError, STALE):
                view.neg()


@on_ranks(3)
def test_a_write_may_read_a_snapshot_of_its_target():
    values = torch.randn(4, 6)
    x = shard(values, 1)
    for each in x, values:
        each[:2] += each[2:].view(-1).view(2, 6)
    assert_exact(x, values)


@on_cpus(3)
def test_a_users_op_that_returns_a_view_or_writes_through_numpy():
    def first_row(x):
        return x[0]

    def clear(x):
        x.numpy()[:] = 0

    x = shard(torch.ones(4, 6), 0)
    view = sharded.register_sharding(first_row, Signature({"x": "i j"}, ["j"]))(x)
    sharded.register_sharding(clear, Signature({"x": "i j"}, ["i j"], whole="i j"))(x)
    assert_exact(x, torch.zeros(4, 6))
    with refused(ShardingError, STALE):
        view.sum()


@on_ranks(3)
def test_a_plain_tensor_cannot_take_the_memory_of_a_split_one():
    x, layer = shard(torch.ones(4, 6), 1), nn.Linear(6, 4)
    before = layer.weight.detach().clone()
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            with refused(ShardingError, r"\.full_tensor\(\)"):
                layer.weight.data = x * 1
            with refused(ShardingError, r"\.full_tensor\(\)"):
                layer.weight.set_(x)
            with refused(ShardingError, r"\.full_tensor\(\)"):
                layer.weight.set_(x, 0, (4, 6), (6, 1))
    assert torch.equal(layer.weight, before)
    layer.weight.data = sharded.ReplicatedTensor(before + 1)
    assert torch.equal(layer.weight, before + 1)


@on_ranks(3)
def test_other_ways_to_hand_a_split_tensor_over():
    values = torch.randn(4, 6)
    for convert in nn.Parameter, nn.Buffer, torch.Tensor, torch.asarray:
        assert_exact(convert(shard(values, 1)).detach(), values)
    parameter = nn.Parameter(torch.zeros(4, 6))
    parameter.grad = shard(values, 1)
    parameter.data.sub_(parameter.grad)
    assert_exact(parameter.detach(), -values)
    plain, split = torch.zeros(4, 6), shard(values, 1)
    row = split[0]
    torch.utils.swap_tensors(plain, split)
    row.add_(1)
    values[0] += 1
    assert_exact(plain, values)
    assert_exact(split, torch.zeros(4, 6))


@on_ranks(2, 3)
def test_a_write_through_each_of_many_views_takes_linear_work():
    def work(count, use):
        x = shard(torch.zeros(3, count), 0)
        with (
            mock.patch.object(state, "increment_version", wraps=state.increment_version) as bump,
            mock.patch.object(state, "new_tensor", wraps=state.new_tensor) as wrap,
        ):
            use(x, x.unbind(1))
        return wrap.call_count + sum(len(call.args[0]) for call in bump.call_args_list)

    def write_each(x, columns):
        for column in columns:
            column.add_(1)
        assert_exact(x, torch.ones(x.shape))

    def detach_each(x, columns):
        return [column.detach() for column in columns]

    def write_a_gradient(x, columns):
        x.add_(torch.ones((), requires_grad=True))

    for use in write_each, detach_each, write_a_gradient:
        assert work(60, use) <= 3.2 * work(20, use), use.__name__


@on_ranks(3)
def test_autograd_notices_a_write_to_a_view_that_it_has_saved():
    for count in 2, 20:
        for before_saving, after_saving in [(False, False), (True, False), (False, True)]:
            x, weight = shard(torch.zeros(3, count), 0), torch.ones(3, requires_grad=True)
            columns = [x[:, at] for at in range(count)]
            if before_saving:
                columns[1].add_(1)
            product = columns[0] * weight
            if after_saving:
                columns[0].detach()
            columns[1].add_(1)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                product.sum().backward()
