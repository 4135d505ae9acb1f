"""The CUDA kernels between collectives: in the emulator over the strict imitation of NCCL, and on GPUs."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from sharded import ChunkShardingSpec, ShardedTensor, add_layer_norm, add_rms_norm, compat, parallelize, shard_tensor
from sharded.comm import group_of
from sharded.kernels import cuda_check, native
from tests.gpu import emulator
from tests.gpu.checks import DTYPES, launches
from tests.gpu.toolkit import needs_gpu
from tests.oracle import assert_exact, assert_matches, communicates, even, rank, shard, world
from tests.ranks import PURE_TORCH, pool_of


def _in_emulator(path, body, *args):
    torch.manual_seed(0)
    with emulator.emulating(path):
        body(*args)


def _on_gpu(body, *args):
    torch.manual_seed(0)
    with group_of(None).locate(torch.device("cuda")) as device:
        assert all(cuda_check.is_trusted(device, dtype) for dtype in DTYPES)
        body(*args)
    torch.cuda.synchronize()


GPU_WORLDS = {"real-2": (2, "cuda"), "real-3": (3, "cuda"), "real-gloo": (2, "cpu")}


@pytest.fixture(params=["emulated", *(pytest.param(name, marks=needs_gpu) for name in GPU_WORLDS)])
def run(request):
    if request.param == "emulated":
        path = request.getfixturevalue("emulator_path")
        return lambda *call: pool_of(PURE_TORCH).run(_in_emulator, path, *call)
    if native.cuda is None:
        pytest.skip(native.why_cuda_missing)
    return lambda *call: pool_of(*GPU_WORLDS[request.param]).run(_on_gpu, *call)


def pending(shape, dtype):
    """Sixteenths, whose fp32 sum is exact in whatever order NCCL takes them."""
    terms = (torch.randn(world(), *shape) * 1024).round().div(16).to(dtype)
    return ShardedTensor.from_partial(terms[rank()].clone()), terms.double().sum(0).to(dtype)


def splits(dim, length):
    """In order, and in reverse with all but one element on one rank."""
    ranks = list(range(world()))
    return even(dim), ChunkShardingSpec(dim, ranks[::-1], sizes=[1, *[0] * (world() - 2), length - 1])


def fused_step(dtype):
    for shape, gather in itertools.product([(18, 64), (1, 17, 111), (2, 19, 1032), (2, 2, 8)], [False, True]):
        (owed, x), residual, weight = (
            pending(shape, dtype),
            torch.randn(shape).to(dtype),
            torch.randn(shape[-1]).to(dtype),
        )
        expected = F.rms_norm((x + residual).double(), shape[-1:], weight.double(), 1e-5).to(dtype)
        for spec in splits(len(shape) - 2, shape[-2]):
            with launches(1), communicates("reduce_scatter", *["all_gather"] * gather):
                normed, total = add_rms_norm(owed, shard(residual, spec), weight, 1e-5, gather=gather)
            assert_exact(total, x + residual)
            assert_matches(normed, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reduce_scatter_kernel_all_gather(run, dtype):
    run(fused_step, dtype)


def writes_into_its_slot():
    owed, _ = pending((1, 6 * world() - 1, 64), torch.bfloat16)
    with (
        mock.patch.object(native.cuda, "launch", wraps=native.cuda.launch) as launch,
        mock.patch.object(compat, "all_gather_single", wraps=compat.all_gather_single) as gather,
    ):
        normed, _ = add_rms_norm(owed, shard(torch.zeros(owed.shape).bfloat16(), 1), None, 1e-5, gather=True)
    out = launch.call_args.args[-3]
    if normed.is_cpu or "nccl" in dist.get_backend():  # Gloo takes GPU tensors through the host
        assert out == gather.call_args.args[1].data_ptr() == normed[0, 6 * rank()].data_ptr()


def test_the_kernel_writes_straight_into_the_gathered_result(run):
    run(writes_into_its_slot)


def split_rows(dtype):
    x, (weight, bias) = torch.randn(5, 112).to(dtype), torch.randn(2, 112).to(dtype)
    expected = F.layer_norm(x.double(), (112,), weight.double(), bias.double()).to(dtype)
    for spec in splits(1, 112):
        tensor = shard(x, spec)
        with launches(2 * bool(tensor.local_tensor().numel())), communicates("all_gather"):
            normed = F.layer_norm(tensor, (112,), weight, bias)
        assert_matches(normed, expected)
        assert_matches(F.rms_norm(tensor, (112,), eps=1e-5), F.rms_norm(x.double(), (112,), eps=1e-5).to(dtype))
        with torch.autocast(x.device.type):
            assert F.layer_norm(tensor, (112,)).dtype == F.layer_norm(x, (112,)).dtype


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_norm_over_a_split_dim(run, dtype):
    run(split_rows, dtype)


def one_rank_falls_back():
    owed, x = pending((17, 64), torch.bfloat16)
    expected = F.layer_norm(x.double(), (64,)).bfloat16()
    choice = mock.patch.object(cuda_check, "is_trusted", return_value=rank() != 1)
    with choice, launches(3 * (rank() != 1)), communicates("reduce_scatter", "all_gather", "all_gather"):
        gathered, _ = add_layer_norm(owed, None, None, None, 1e-5, gather=True)
        split = F.layer_norm(shard(x, 1), (64,))
    assert_matches(gathered, expected)
    assert_matches(split, expected)


def test_a_rank_that_uses_the_reference_runs_the_same_collectives(run):
    run(one_rank_falls_back)


def moves():
    for dtype in torch.int16, torch.bool, torch.bfloat16, torch.complex64:
        values = torch.randint(3, (5, 7)).to(dtype)
        for source, target in itertools.product(splits(0, 5), splits(1, 7)):
            assert_exact(shard_tensor(values, source).reshard(target), values)


def test_uneven_shards_of_any_dtype_move(run):
    run(moves)


def parallel_block():
    reference = nn.Sequential(
        nn.Embedding(11, 24), nn.RMSNorm(24), nn.Linear(24, 37), nn.Linear(37, 24), nn.LayerNorm(24)
    )
    plan = dict(zip("01234", ["vocab", "norm", "column", "row", "norm"], strict=True))
    model = parallelize(copy.deepcopy(reference), plan)
    for tokens in 1, 41:
        ids = torch.randint(11, (2, tokens))
        may_not_wait = ids.is_cuda and "nccl" in dist.get_backend()
        model(ids)  # NCCL connects on first use
        with launches(2):
            try:
                if may_not_wait:
                    torch.cuda.set_sync_debug_mode("error")
                found = model(ids)
            finally:
                if may_not_wait:
                    torch.cuda.set_sync_debug_mode("default")
        assert_matches(found, copy.deepcopy(reference).double()(ids).float())


def test_a_parallel_block_matches_and_never_waits_for_the_device(run):
    run(parallel_block)
