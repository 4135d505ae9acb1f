import itertools
import math
import operator

import torch
import torch.nn.functional as F
from torch import nn

from sharded import ReplicatedTensor, ShardedTensor
from sharded.ops.pointwise import ACTIVATIONS
from tests.oracle import (
    assert_exact,
    assert_matches,
    assert_same_layout,
    communicates,
    layouts,
    pending,
    rank,
    refused,
    shard,
)
from tests.ranks import on_ranks, slow_except

ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv"}


def forms(name):
    """As function, method and operator."""
    return getattr(torch, name), lambda a, b: getattr(a, name)(b), getattr(operator, ARITHMETIC[name])


@on_ranks(name=slow_except(ARITHMETIC, "sub"))
def test_with_scalars_and_replicated_operands(name):
    a, b = torch.rand(5, 2) + 1, torch.rand(3, 5, 2) + 1
    others = [2, 0.5, b[0, 0, 0], b[0], b[0, 0], b[0, :, :1], b[:1, :1, :1], b]
    others += [ReplicatedTensor(b[0]), ReplicatedTensor(b[0, 0])]
    function, method, infix = forms(name)
    for tensor, other in itertools.product(layouts(a), others):
        ops = [function, method, infix, lambda x, y: infix(y, x), lambda x, y: function(y, x)]
        with communicates():
            results = [op(tensor, other) for op in ops]
        plain = other.as_subclass(torch.Tensor) if isinstance(other, torch.Tensor) else other
        for op, result in zip(ops, results, strict=True):
            assert type(result) is ShardedTensor
            assert_exact(result, op(a, plain))


@on_ranks(name=slow_except(ARITHMETIC, "sub", "mul"))
def test_across_layouts(name):
    a, b = torch.rand(5, 2) + 1, torch.rand(5, 2) + 1
    for other in b, b[:1], b[:, :1], b[0]:
        for left, right in itertools.product(layouts(a), layouts(other)):
            assert_exact(forms(name)[2](left, right), forms(name)[0](a, other))


@on_ranks(name=ARITHMETIC)
def test_in_place_keeps_the_tensor_and_its_layout(name):
    a, b = torch.rand(5, 2) + 1, torch.rand(5, 2) + 1
    others = [(2, 2), (b, b), (ReplicatedTensor(b[0]), b[0]), (shard(b, 0), b), (shard(b, 1), b), pending(5, 2)]
    for op in getattr(operator, f"i{ARITHMETIC[name]}"), lambda x, y: getattr(x, f"{name}_")(y):
        for other, value in others:
            for tensor, twin in zip(layouts(a), layouts(a), strict=True):
                assert op(tensor, other) is tensor
                assert_matches(tensor, op(a.clone(), value))
                assert_same_layout(tensor, twin)
            plain = a.clone()
            assert_matches(op(plain, other), op(a.clone(), value))
            assert_matches(plain, op(a.clone(), value))


@on_ranks()
def test_keywords_and_promotion():
    a, b = torch.arange(1, 11).view(5, 2), torch.arange(3, 13).view(5, 2)
    for op in (
        lambda x, y: torch.add(x, y, alpha=2),
        lambda x, y: torch.sub(other=y, input=x, alpha=3),
        lambda x, y: torch.rsub(x, y, alpha=3),
        lambda x, y: x.__rsub__(y),
        lambda x, y: torch.div(-y, x, rounding_mode="floor"),
        lambda x, y: x / y,
        lambda x, y: x.half() * torch.tensor(2.0, dtype=torch.float64),
        lambda x, y: x.half() * y.double(),
        lambda x, y: x.bool() + y.bool(),
        lambda x, y: x * 1j,
    ):
        assert_exact(op(shard(a, 0), shard(b, 1)), op(a, b))


@on_ranks()
def test_errors_reach_every_rank():
    tensor, integers = shard(torch.ones(1, 4), 0), shard(torch.arange(4), 0)
    with refused(ValueError, r"don't broadcast: input is \[1, 4\] split on dim 0, other is \[3\]"):
        tensor + torch.ones(3)
    with refused(RuntimeError, "doesn't fit"):
        tensor.add_(torch.ones(2, 4))
    with refused(RuntimeError, "can't be cast"):
        integers.add_(shard(torch.ones(4), 0))
    with refused(TypeError):
        tensor + "one"
    with refused(RuntimeError, "boolean"):
        tensor.masked_fill(torch.ones(4), 0)
    with refused(RuntimeError, "overflow"):
        tensor.masked_fill(torch.ones(4, dtype=torch.bool), torch.tensor(1j))
    if tensor.is_cpu:
        with refused(RuntimeError, "ZeroDivisionError"):
            torch.div(torch.ones(4, dtype=torch.int64), integers, rounding_mode="trunc")


@on_ranks()
def test_pending_sums_pass_only_through_linear_ops():
    (p, a), (q, b) = pending(5, 4), pending(5, 4)
    for op in lambda x, y: x + y, lambda x, y: 2 * x - y / 4, lambda x, y: torch.add(-x, y, alpha=3):
        with communicates():
            result = op(p, q)
        assert_matches(result, op(a, b))
    for op in (
        lambda x, y: x + 10,
        lambda x, y: 10 - x,
        lambda x, y: x * y,
        lambda x, y: x * math.inf,
        lambda x, y: x / 0,
        lambda x, y: 1 / (x + 9),
        lambda x, y: x + torch.ones(4),
        lambda x, y: x.relu(),
        lambda x, y: (x * 3).long(),
        lambda x, y: x.clone().clamp_(max=0.1),
    ):
        assert_matches(op(p, q), op(a, b))


@on_ranks()
def test_masked_fill_and_nan_to_num():
    values, mask = torch.randn(4, 5, 3), torch.rand(4, 5, 3) > 0.5
    for tensor in layouts(values):
        for part in mask, mask[0], mask[:, :1], mask[0, 0, 0], shard(mask, tensor.sharding_spec()):
            with communicates():
                filled = [tensor.masked_fill(part, math.nan), torch.masked_fill(tensor, part, torch.tensor(math.nan))]
                filled.append(tensor.clone().masked_fill_(part, value=math.nan))
                numbers = [torch.nan_to_num(filled[0], nan=7.0), filled[0].clone().nan_to_num_(7.0)]
            expected = values.masked_fill(mask if isinstance(part, ShardedTensor) else part, math.nan)
            for result in filled:
                assert_exact(result, expected)
            for result in numbers:
                assert_exact(result, expected.nan_to_num(7.0))


@on_ranks()
def test_activations_are_local():
    values = torch.randn(5, 2) * 3
    ops = [getattr(F, name) for name in ACTIVATIONS.split() if name != "threshold"]
    ops += [nn.Threshold(0.1, 2), nn.GELU("tanh"), nn.LeakyReLU(0.3), torch.tanh, torch.Tensor.sigmoid]
    ops += [lambda x: nn.SiLU(inplace=True)(x.clone()), lambda x: F.relu_(x.clone()), lambda x: abs(x) ** 0.5]
    for tensor, op in itertools.product(layouts(values), ops):
        with communicates():
            result = op(tensor)
        assert_matches(result, op(values))
        assert_same_layout(result, tensor)
    tensor = shard(values, 0)
    assert F.relu(tensor, inplace=True) is tensor
    assert_exact(tensor, values.relu())


@on_ranks()
def test_casts_are_local():
    values = torch.randn(5, 2) * 9
    for tensor in layouts(values):
        for op in (
            *map(operator.methodcaller, ["double", "half", "bfloat16", "int", "long", "bool", "cpu"]),
            lambda x: x.to(torch.float64),
            lambda x: x.to(dtype=torch.int16, copy=True),
            lambda x: x.type(torch.float16),
            lambda x: x.type_as(torch.ones(3).double()),
            lambda x: x.to(x.t().half()),
        ):
            with communicates():
                result = op(tensor)
            assert_exact(result, op(values))
        with communicates():
            assert_exact(values.type_as(tensor.double()), values.double())
            assert tensor.type() == values.type()


@on_ranks()
def test_no_ops_return_the_same_tensor():
    for tensor in shard(torch.randn(5, 2), 1), pending(5, 2)[0]:
        with communicates():
            same = [tensor.float(), tensor.to(tensor.device), tensor.contiguous(), nn.Dropout().eval()(tensor)]
        assert all(each is tensor for each in same)


@on_ranks(2, 3)
def test_half_precision_terms_are_not_scaled_into_overflow():
    owed = ShardedTensor.from_partial(torch.tensor([[1000.0], [-999.0], [0.0]][rank()]).half())
    assert_exact(owed * 100, torch.tensor([100.0]).half())
