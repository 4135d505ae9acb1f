import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from sharded import ShardingError
from sharded.layout import chunk_sizes
from tests.oracle import communicates, rank, refused, world
from tests.ranks import PURE_TORCH, on_ranks
from tests.test_docstrings import own_docstring, run_examples

ops = torch.ops.sharded
PUBLIC_OPS = ["all_reduce", "reduce_scatter", "all_gather", "rms_norm", "add_rms_norm", "add_rms_norm2"]


def mine(whole, dim):
    return whole.split(chunk_sizes(whole.shape[dim], world()), dim)[rank()]


@on_ranks(1, 2, 3, PURE_TORCH)
def test_collectives():
    name = dist.group.WORLD.group_name
    for shape, dim in ((7, 4), 0), ((2, 4, 3), 1), ((2, 1, 3), -2), ((3, 5), -1), ((0, 4), 0):
        terms = torch.randn(world(), *shape[::-1]).permute(0, *range(len(shape), 0, -1))  # not contiguous
        term, total = terms[rank()], terms.sum(0)
        with communicates("all_reduce", "reduce_scatter", "all_gather"):
            whole, piece = ops.all_reduce(term, name), ops.reduce_scatter(term, dim, name)
            gathered = ops.all_gather(piece, dim, shape[dim], name)
        torch.testing.assert_close([whole, piece, gathered], [total, mine(total, dim), total])
        assert whole.is_contiguous() and piece.is_contiguous() and gathered.is_contiguous()


@on_ranks(1, 2, 3, PURE_TORCH)
def test_the_fused_step():
    for tokens in 1, 4, 7:
        terms, residual, weight = torch.randn(world(), 2, tokens, 8), torch.randn(2, tokens, 8), torch.randn(8)
        total, name = terms.sum(0) + residual, dist.group.WORLD.group_name
        rows = ops._slice_tokens(residual, 1, tokens, name)
        with communicates("reduce_scatter", "all_gather"):
            found = ops._reduce_scatter_norm(
                terms[rank()], rows, weight.requires_grad_(), None, 0.1, True, 1, True, name
            )
        torch.testing.assert_close(found, (F.layer_norm(total, (8,), weight, None, 0.1), mine(total, 1)))
        found[0].add_(1)  # autograd allows this only if it is no view


def test_norms():
    x, weight = torch.randn(8, 5).t(), torch.randn(8)
    torch.testing.assert_close(ops.rms_norm(x, weight, 0.1), F.rms_norm(x, (8,), weight, 0.1))
    torch.testing.assert_close(ops.rms_norm(x, None, None), F.rms_norm(x, (8,)))
    for residual in torch.randn(5, 8), torch.randn(8), torch.randn(2, 1, 8), torch.randn(5, 8).bfloat16():
        expected = F.rms_norm(x + residual, (8,), weight, 0.1)
        torch.testing.assert_close(ops.add_rms_norm(x, residual, weight, 0.1), expected)
        torch.testing.assert_close(ops.add_rms_norm2(x, residual, weight, 0.1), (expected, x + residual))
    for device in "cpu", "meta":
        with pytest.raises(ValueError, match="shape"):
            ops.rms_norm(x.to(device), weight[:7].to(device), 0.1)


def samples():
    x, residual, weight, name = torch.randn(2, 4, 8), torch.randn(2, 4, 8), torch.randn(8), dist.group.WORLD.group_name
    return [
        (ops.all_reduce, x, name),
        (ops.reduce_scatter, x, 1, name),
        (ops.all_gather, mine(x, 1).clone(), 1, 4, name),
        (ops.rms_norm, x, weight, 0.1),
        (ops.add_rms_norm, x, residual, weight, 0.1),
        (ops.add_rms_norm2, x, residual, weight, 0.1),
        (ops._slice_tokens, x, 1, 4, name),
        (ops._restride, x, [1, 0, 2]),
        (ops._reduce_scatter_norm, x, mine(residual, 1).clone(), weight, None, 0.1, False, 1, True, name),
    ]


@on_ranks(3)
def test_opcheck():
    for op, *arguments in samples():
        torch.library.opcheck(op.default, tuple(arguments))


@on_ranks(2)
def test_backward_raises():
    for op, x, *others in samples():
        result = op(x.clone().requires_grad_(), *others)
        with pytest.raises(ShardingError, match="gradients are not offered"):
            (result[1] if isinstance(result, tuple) else result).sum().backward()
    # Tracing the backward pass ahead of time must not stop the forward pass.
    torch.compiler.reset()
    result = torch.compile(lambda x: ops.rms_norm(x, None, 0.1), backend="aot_eager")(x.requires_grad_())
    with pytest.raises(ShardingError, match="gradients are not offered"):
        result.sum().backward()


@on_ranks(3, PURE_TORCH)
def test_bad_arguments_raise_on_every_rank():
    x, name = torch.randn(2, 4), dist.group.WORLD.group_name
    with refused(ValueError, "no process group named 'tp'"):
        ops.all_reduce(x, "tp")
    with refused(IndexError, "out of range"):
        ops.reduce_scatter(x, 2, name)
    with refused(ValueError, r"size 5 lies on the ranks as \[2, 2, 1\]"):  # which only the last rank can see
        ops.all_gather(x, 0, 5, name)


@on_ranks(2, name=PUBLIC_OPS)
def test_the_docstring_names_each_argument_and_its_example_runs(name):
    op = getattr(ops, name)
    text = own_docstring(op)
    assert own_docstring(op.default) == text
    for argument in op.default._schema.arguments:
        assert f"\n    {argument.name}: " in text
    run_examples(text, name)


@pytest.mark.slow
def test_a_plain_import_defines_the_ops_without_dynamo():
    script = (
        "import sys, torch, sharded; sharded.fx.SequenceParallelPass; "
        "torch.ops.sharded.rms_norm(torch.ones(2, 2), None, 0.1); "
        "assert not {'torch._dynamo', 'sympy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
