"""Under autocast, each result has torch's dtype and value. CPU ranks try their own autocast, and then CUDA's lists."""

import itertools
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from sharded import ShardedTensor, add_layer_norm, add_rms_norm
from sharded.dispatch.registry import REGISTRY
from sharded.nn import RMSNorm
from tests.dispatch import cuda_autocast
from tests.fx import harness
from tests.gpu.toolkit import needs_gpu
from tests.models.models import FAMILIES, padded_batch, with_twin
from tests.oracle import assert_exact, assert_matches, even, layouts, rank, shard, without_fallback, world
from tests.ranks import LONG, PURE_TORCH, device, on_ranks, pool_of, slow_except
from tools.sweeps import op_sweep

WORLDS = 1, 2, 3, PURE_TORCH
HALF = {"rtol": 2e-2, "atol": 2e-2}
DTYPES = torch.bfloat16, torch.float16, torch.float32


def each_autocast():
    """Yields what enters autocast in bf16. On the CPU it does so twice, the second time with CUDA's lists."""
    yield partial(torch.autocast, device().type, torch.bfloat16)
    if device().type == "cpu":
        yield cudas_autocast


@contextmanager
def cudas_autocast():
    with cuda_autocast.imitated(), torch.autocast("cpu", torch.bfloat16):
        yield


def exact_pending(*shape, dtype):
    terms = torch.randint(8, (world(), *shape)).to(dtype)
    return ShardedTensor.from_partial(terms[rank()].clone()), terms.sum(0, dtype=dtype)


def test_the_imitation_has_cudas_lists():
    # Torch bans the first, and registers the others beside its lists. None of those has a rule.
    others = {
        "aten::binary_cross_entropy",
        "aten::_cudnn_rnn",
        "aten::cudnn_convolution",
        "aten::cudnn_convolution_transpose",
        "aten::linalg_matrix_sqrth",
    }
    assert cuda_autocast.policies().keys() == cuda_autocast.ops_under("AutocastCUDA") - others
    x = torch.ones(2, 2).bfloat16()
    with cudas_autocast():
        assert [each.dtype for each in (x.sum(0), x.softmax(0), x.norm(), x.exp())] == [torch.float32] * 4
        assert (
            (x.float() @ x).dtype is x.sum(dtype=x.dtype).dtype is F.pad(x, (1, 1), "reflect").dtype is torch.bfloat16
        )
    with torch.autocast("cpu"):
        assert (x.sum(0).dtype, F.pad(x, (1, 1), "reflect").dtype) == (torch.bfloat16, torch.float32)


def sweep(lists, dtype):
    """Two samples of each op that has a rule, split on its first and last dims and as a pending sum."""
    ours, where = {each.name for each in REGISTRY}, "cuda" if lists == "real" else "cpu"
    with cuda_autocast.imitated() if lists == "imitated" else nullcontext():
        library = op_sweep.load_library("pending", where)._replace(autocast=torch.bfloat16)
        return {
            name: op_sweep.sweep_op(name, dtype, 2, library)
            for name, op in op_sweep.op_infos(dtype, where).items()
            if any(each.name.rpartition(".")[2] in ours for each in (op, *op.aliases))
        }


# An op that autocast knows casts bf16 up or fp32 down. The CPU's autocast refuses to join fp16 tensors.
@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("lists", "dtype"),
    [
        ("imitated", torch.bfloat16),
        pytest.param("imitated", torch.float32, marks=LONG),
        pytest.param("cpu", torch.float16, marks=LONG),
        *(pytest.param("real", dtype, marks=needs_gpu) for dtype in (torch.bfloat16, torch.float32)),
    ],
    ids=str,
)
def test_every_rule(lists, dtype):
    # Only half precision on three ranks makes the NCCL path add by itself, and two ranks are quicker.
    # Real GPU tensors go over Gloo, which is much quicker than NCCL between ranks that share a GPU.
    ranks = pool_of(PURE_TORCH if (lists, dtype) == ("imitated", torch.bfloat16) else 2, "cpu").run(sweep, lists, dtype)
    outcomes = {name: op_sweep.worst([each[name] for each in ranks]) for name in ranks[0]}
    good = "not run", "same error", "rule", "fallback", "matches in fp64"
    bad = [f"{name}: {each.verdict}: {each.detail}" for name, each in outcomes.items() if each.verdict not in good]
    assert not bad, "\n".join(bad)
    assert sum(each.verdict == "rule" for each in outcomes.values()) > 250


@on_ranks(*WORLDS)
def test_collectives_keep_their_dtype():
    for autocast, dtype in itertools.product(each_autocast(), DTYPES):
        (owed, value), values = exact_pending(33, 8, dtype=dtype), torch.randn(5, 7).to(dtype)
        with autocast():
            moved = [owed.redistribute(even(0)), owed.full_tensor(), shard(values, 1).full_tensor()]
        for found, expected in zip(moved, [value, value, values], strict=True):
            assert_exact(found, expected)


@on_ranks(*WORLDS)
def test_softmax_over_the_split_dim_is_rounded_no_more_than_torchs():
    x = torch.randn(4, 9).bfloat16()
    for autocast, op in itertools.product(each_autocast(), [torch.softmax, torch.log_softmax]):
        with autocast():
            found, expected = op(shard(x, 1), 1), op(x, 1)
        assert_matches(found, expected)


@on_ranks(*WORLDS, dtype=[torch.bfloat16, torch.float32])
def test_norms_of_every_kind_of_input(dtype):
    for autocast in each_autocast():
        with autocast():
            for weight_dtype in dtype, torch.float32:
                (owed, x), (weight, bias) = exact_pending(33, 64, dtype=dtype), torch.randn(2, 64).to(weight_dtype)
                rms, layer = F.rms_norm(x + x, [64], weight, 1e-5), F.layer_norm(x + x, [64], weight, bias)
                for input, gather in itertools.product([owed, shard(x, 0), shard(x, 1), x], [False, True]):
                    normed, total = add_rms_norm(input, x, weight, 1e-5, gather=gather)
                    assert_matches(normed, rms)
                    assert_exact(total, x + x)
                    assert_matches(add_layer_norm(input, x, weight, bias, 1e-5, gather=gather)[0], layer)


@on_ranks(2, PURE_TORCH)
def test_operands_of_mixed_dtypes_need_no_gathering():
    x, weight, target = torch.randn(6, 4).bfloat16(), torch.rand(4, 4), torch.randint(4, (6,))
    ops = [
        lambda x: torch.addmm(weight[0], x, weight),
        lambda x: F.linear(x, weight, weight[0]),
        lambda x: F.scaled_dot_product_attention(x[:, None], weight[None, :1], weight[None, :1]),
        lambda x: F.cross_entropy(x, target, weight[0]),
        lambda x: F.mse_loss(x, weight[:1].expand(6, 4)),
        lambda x: torch.exp(x, out=torch.empty_like(x)),
    ]
    for autocast in each_autocast():
        with autocast(), without_fallback():
            for op, split in itertools.product(ops, layouts(x)):
                assert_matches(op(split), op(x), **HALF)


@pytest.mark.slow
@on_ranks(*WORLDS, family=["llama", "qwen3", "gemma2", "gpt2", "bert"])
def test_a_model_is_as_close_to_fp32_as_one_process_is(family):
    inputs = padded_batch(2, 20) | {"output_hidden_states": True}
    for autocast, dtype in itertools.product(each_autocast(), [torch.float32, torch.bfloat16]):
        model, reference = with_twin(FAMILIES[family]().to(dtype))
        with autocast(), without_fallback():
            found, single = model(**inputs), reference(**inputs)
        dtypes = [[each.dtype for each in (out.logits, *out.hidden_states)] for out in (found, single)]
        assert dtypes[0] == dtypes[1]
        exact = reference.float()(**inputs).logits[:, 4:]
        assert (found.logits[:, 4:] - exact).norm() < 1.5 * (single.logits[:, 4:] - exact).norm()


@on_ranks(2)
def test_a_models_own_norm_keeps_its_dtype():
    for family, autocast in itertools.product(["llama", "gemma2"], [nullcontext, *each_autocast()]):
        model, reference = with_twin(FAMILIES[family]())
        owed, x = exact_pending(1, 20, model.config.hidden_size, dtype=torch.bfloat16)
        with autocast():
            assert_matches(model.model.norm(owed), reference.model.norm(x), **HALF)


@on_ranks(2)
def test_a_models_own_norm_may_hold_what_cant_be_copied():
    norm, x = FAMILIES["llama"]().model.norm, torch.randn(3, 24).bfloat16()
    norm.group = dist.group.WORLD
    assert_matches(RMSNorm.from_module(norm)(x), norm(x), **HALF)


class NormWithOptionalBias(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.randn(8)), 1e-5
        self.register_parameter("bias", None)

    def forward(self, x):
        scaled = self.weight * F.rms_norm(x, [8], eps=self.eps)
        return scaled if self.bias is None else scaled + self.bias


@on_ranks(2)
def test_a_models_own_norm_may_read_a_bias_that_is_none():
    norm, x = NormWithOptionalBias(), torch.randn(3, 8).bfloat16()
    assert_matches(RMSNorm.from_module(norm)(x), norm(x), **HALF)


def spelled_layer_norm(x):
    centered = x.float() - x.float().mean(-1, keepdim=True)
    return (centered * torch.rsqrt(centered.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


NORMS = {
    "layer_norm": lambda x, w: F.layer_norm(x, w.shape, w),
    "rms_norm": lambda x, w: F.rms_norm(x, w.shape, w),
    "spelled out": lambda x, w: spelled_layer_norm(x),
    "our op": lambda x, w: torch.ops.sharded.rms_norm(x, w, 1e-5),
}


@on_ranks(2, norm=slow_except(NORMS, "rms_norm", "spelled out"), fits_one_step=[True, False])
def test_the_graph_pass_keeps_a_norms_dtype(norm, fits_one_step):
    group, arguments = dist.group.WORLD.group_name, harness.inputs(dtype=torch.bfloat16)

    def function(x, y, r, w):
        total = r + torch.ops.sharded.all_reduce(x, group)
        early = r * 2 if fits_one_step else total * 2
        return NORMS[norm](total, w), early

    exported = harness.by_export(function, arguments)
    harness.rewrite(exported)
    for autocast in nullcontext, *each_autocast():
        with autocast():
            for rewritten in exported, harness.compiled(function, arguments)[0]:
                assert "rs" in harness.assert_same_results(rewritten, function, arguments, **HALF)


@on_ranks(2)
def test_a_model_can_be_split_under_autocast():
    for autocast in each_autocast():
        with autocast():
            model, reference = with_twin(FAMILIES["phi3"]().half())
            for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
                assert torch.equal(ours.full_tensor() if isinstance(ours, ShardedTensor) else ours, theirs)
