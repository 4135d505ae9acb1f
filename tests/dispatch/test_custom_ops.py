import pytest
import torch
from torch import Tensor

from sharded import ShardedTensor, ShardingError, Signature, register_sharding
from tests.layout.layouts import every_tensor
from tests.oracle import (
    assert_gradients_as_in_torch,
    assert_matches,
    communicates,
    layouts,
    leaf,
    pending,
    refused,
    shard,
    without_fallback,
    world,
)
from tests.ranks import on_ranks


@torch.library.custom_op("sharded_tests::project", mutates_args=())
def project(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, scale: float = 1.0) -> Tensor:
    return scale * x @ weight.T + (0 if bias is None else bias)


def save_operands(ctx, inputs, keyword_only_inputs, output):
    ctx.save_for_backward(*inputs[:2])


def project_backward(ctx, gradient):
    """For a call with no bias and no scale."""
    x, weight = ctx.saved_tensors
    return gradient @ weight, gradient.T @ x, None


project.register_autograd(project_backward, setup_context=save_operands)


@torch.library.custom_op("sharded_tests::summarize", mutates_args=())
def summarize(x: Tensor) -> tuple[Tensor, Tensor]:
    return x * 2, x.sum(1)


@torch.library.custom_op("sharded_tests::accumulate_", mutates_args=["total"])
def accumulate_(x: Tensor, total: Tensor) -> None:
    total += x.cumsum(1)


@torch.library.custom_op("sharded_tests::weigh", mutates_args=())
def weigh(weights: Tensor, parts: list[Tensor]) -> Tensor:
    return sum(part * weights for part in parts)


@torch.library.custom_op("sharded_tests::running", mutates_args=())
def running(x: Tensor, down: bool = False) -> Tensor:
    return x.cumsum(0 if down else 1)


def python_accumulate_(x, total):
    return total.add_(x.cumsum(1))


PROJECT = Signature({"x": "... k", "weight": "n k", "bias": "n"}, ["... n"], summed="k")
register_sharding(project, PROJECT)
register_sharding(torch.ops.sharded_tests.summarize, Signature({"x": "b k"}, ["b k", "b"], summed="k"))
register_sharding(torch.ops.sharded_tests.accumulate_.default, Signature({"x": "b k", "total": "b k"}, [], whole="k"))
register_sharding(weigh, Signature({"weights": "k", "parts": "b k"}, ["b k"]))
register_sharding(running, lambda x, down: Signature({"x": "i j"}, ["i j"], whole="i" if down else "j"))
sharded_accumulate_ = register_sharding(python_accumulate_, Signature({"x": "b k", "total": "b k"}, ["b k"], whole="k"))


def forms(values):
    """Plain, under every spec and, on four ranks, under every layout of a mesh."""
    yield values.clone()
    yield from every_tensor(values) if world() == 4 else layouts(values)


@on_ranks(1, 3, 4)
def test_keywords_optional_tensors_and_lists():
    x, weight, bias = torch.randn(5, 3), torch.randn(2, 3), torch.randn(2)
    with without_fallback():
        for a in forms(x):
            for b in forms(weight):
                assert_matches(project(a, weight=b, scale=2.0), project(x, weight, scale=2.0))
                assert_matches(torch.ops.sharded_tests.project(a, b, bias=shard(bias, 0)), project(x, weight, bias))
            assert_matches(weigh(parts=[a, shard(x, 1), x], weights=x[0]), weigh(x[0], [x] * 3))
            for found, expected in zip(summarize(a), summarize(x), strict=True):
                assert_matches(found, expected)
            for down in False, True, False:
                assert_matches(running(a, down=down), running(x, down))
            assert_matches(running(a), running(x))


@on_ranks(3)
def test_a_fitting_layout_moves_nothing():
    x, weight = torch.randn(5, 4), torch.randn(2, 4)
    with communicates():
        rows, owed = project(shard(x, 0), weight), project(shard(x, 1), shard(weight, 1))
        accumulate_(x, shard(x, 0))
    assert rows.sharding_spec().dim == 0 and "pending" in repr(owed)


@on_ranks(1, 3, 4, inference=[False, True])
def test_writes_land_and_the_target_keeps_its_layout(inference):
    x, start = torch.randn(5, 3), torch.randn(5, 3)
    with torch.inference_mode(inference), without_fallback():
        for op in accumulate_, sharded_accumulate_:
            for source in x, shard(x, 0), shard(x, 1):
                for total in forms(start):
                    before, row = repr(total), total[1]
                    result = op(source, total=total)
                    assert result is (None if op is accumulate_ else total)
                    assert type(total) is Tensor or "pending" in before or repr(total) == before
                    assert_matches(total, start + x.cumsum(1))
                    assert_matches(row, (start + x.cumsum(1))[1])


@on_ranks(3)
def test_writes_that_cannot_land_raise():
    x = torch.randn(4, 6)
    for op in accumulate_, sharded_accumulate_:
        snapshot = shard(x, 1).view(-1).view(4, 6)
        with pytest.raises(ShardingError, match="read-only"):
            op(x, snapshot)
        assert_matches(snapshot, x)
    count = register_sharding(
        lambda x, seen: (seen.add_(x.sum(0)), x + 1)[1], Signature({"x": "b k", "seen": "k"}, ["b k"])
    )
    with pytest.raises(ShardingError, match="seen"):
        count(shard(x, 0), torch.zeros(6))
    first = register_sharding(lambda x: x[:, 0], Signature({"x": "b k"}, ["b"]))
    with pytest.raises(ShardingError, match="read-only"):
        first(shard(x, 0)).zero_()


@torch.library.custom_op("sharded_tests::step", mutates_args=["count", "values"])
def step(count: Tensor, values: Tensor) -> None:
    count += 1
    values /= count


register_sharding(step, Signature({"count": "", "values": "i"}, []))


@on_ranks(3)
def test_ranks_act_alike_whatever_their_shards():
    def ruled(function, outputs=("i j",), **options):
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        return register_sharding(function, Signature(dict.fromkeys(names, "i j"), list(outputs), **options))

    counts, values = shard(torch.arange(3.0), 0), shard(torch.full((3,), 3.0), 0)
    step(counts[2], values)
    assert (counts.tolist(), values.tolist()) == ([0, 1, 3], [1, 1, 1])

    x, out = torch.randn(4, 2), torch.zeros(4, 2)  # the last rank's shard is empty
    assert ruled(lambda out, x: out.add_(x) if x.numel() else out)(out, shard(x, 0)) is out
    assert_matches(out, x)
    ruled(lambda x: x * 2 if x.numel() else x)(shard(x, 0)).zero_()
    with communicates():
        ruled(lambda x: (x.add_(1), None)[1], outputs=[])(target := shard(x, 0))
    assert_matches(target, x + 1)
    with pytest.raises(ShardingError, match="read-only"):  # on the rank with one row, it is contiguous already
        ruled(lambda x: x.contiguous())(shard(torch.randn(3, 7), 1).t()).zero_()
    with pytest.raises(ValueError, match="output 0"):
        ruled(lambda x: (x * 2).squeeze())(shard(torch.randn(7, 3), 0))
    with pytest.raises(ShardingError, match="shares memory"):
        ruled(lambda a, b: a.add_(1) + b, whole="i")(target[:3], target[1:])
    assert_matches(target, x + 1)


@on_ranks(3)
def test_python_functions():
    def pad(x, *others, width=1):
        assert not any(isinstance(each, ShardedTensor) for each in (x, *others))
        return torch.nn.functional.pad(x + sum(others), (0, width)), None

    padded = register_sharding(pad, Signature({"x": "b k", "others": "b k"}, ["b wider"]))
    x, (owed, total) = torch.randn(4, 2), pending(4, 2)
    found, nothing = padded(shard(x, 0), owed, x, width=3)
    assert nothing is None and found.sharding_spec().dim == 0
    assert_matches(found, pad(x, total, x, width=3)[0])
    assert_matches(padded(x)[0], pad(x)[0])
    assert_gradients_as_in_torch(lambda *parts: padded(*parts, width=3)[0], [shard(x, 0), owed, x])


@on_ranks(1, 3, 4)
def test_an_ops_own_backward_runs_on_the_shards():
    x, weight = torch.randn(2, 5, 3, dtype=torch.float64)
    with without_fallback():
        for a in forms(x):
            for b in weight, shard(weight, 0), shard(weight, 1):
                assert_gradients_as_in_torch(project, [a, b])


@on_ranks(3)
def test_an_op_that_writes_or_has_no_backward_raises_in_the_backward_pass():
    x = leaf(shard(torch.randn(2, 3), 0))
    with pytest.raises(RuntimeError, match="no autograd formula was registered"):
        running(x).sum().backward()
    loss = sharded_accumulate_(x, x * 1).sum()
    with pytest.raises(ShardingError, match="since it writes an operand"):
        loss.backward()


@on_ranks(3)
def test_calls_that_do_not_fit():
    x = shard(torch.randn(4, 2), 0)
    with refused(ValueError, "weight must have 2 dims"):
        project(x, torch.randn(2))
    with refused(ValueError, "k sizes differ"):
        project(x, torch.randn(2, 3))
    with refused(ValueError, "parameter 'y'"):
        register_sharding(lambda x, y: x + y, Signature({"x": "..."}, ["..."]))(x, x)
    with refused(ValueError, "output 0"):
        register_sharding(lambda x: x.sum(1), Signature({"x": "b k"}, ["b k"]))(x)
    with refused(ValueError, "2 values"):
        register_sharding(lambda x: (x + 1, x + 2), Signature({"x": "b k"}, ["b k"]))(x)
    with refused(ValueError, "must return a Signature"):
        register_sharding(lambda x: x, lambda x: None)(x)


@pytest.mark.parametrize(
    ("op", "signature", "message"),
    [
        (project, Signature({"x": "k", "wieght": "n k"}, ["n"]), "no parameter 'wieght'"),
        (project, Signature({"x": "k"}, ["k"]), "parameter 'weight'"),
        (project, Signature({**PROJECT.inputs, "scale": ""}, ["n"]), "'scale' is not a tensor"),
        (project, Signature({"x": "b,k", "weight": "n k"}, ["n"]), "pattern of 'x'"),
        (project, Signature(PROJECT.inputs, "... n"), "list of output"),
        (project, Signature(PROJECT.inputs, ["... n"], summed="j"), "summed='j'"),
        (torch.bmm, Signature({"input": "b m k", "other": "b k n"}, ["b m n"]), "no parameter 'other'"),
        (torch.ops.aten.add, Signature({}, []), "overloads"),
        (project, "b k", "rule must be"),
    ],
)
def test_signatures_that_do_not_fit(op, signature, message):
    with pytest.raises(ValueError, match=message):
        register_sharding(op, signature)
