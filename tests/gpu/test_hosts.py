"""Starting ranks on a host with a GPU: pools, torchrun and the commands. Nothing here needs the network."""

import time
from datetime import timedelta

import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers

from sharded import CollectiveError, Pool, ShardedTensor
from tests.commands import TORCHRUN, python
from tests.gpu.pools import start_gpu_ranks
from tests.gpu.toolkit import needs_gpu
from tests.models.models import tiny

pytestmark = needs_gpu

# With these, CUDA refuses all machine code, and may not compile any either. Torch still counts the GPU.
NO_KERNEL_RUNS = {"CUDA_FORCE_PTX_JIT": "1", "CUDA_DISABLE_PTX_JIT": "1"}
ONE_GPU = {"CUDA_VISIBLE_DEVICES": "0"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model, whose words are the numbers up to 100."""
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    tiny().save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(each): each for each in range(101)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def generate(folder, *flags, launcher=(), **environment):
    flags = "--model", folder, "--prompt", "3 4 5", "--max-new-tokens", 4, "--check", *flags
    result = python(*launcher, "-m", "sharded", "generate", *flags, **environment)
    assert result.returncode == 0 and "check passed" in result.stderr, result.stderr
    return result.stderr


def test_generate_uses_a_single_gpu_and_says_so(folder):
    report = generate(folder, **ONE_GPU)
    for fact in "device: cuda, 1 rank", "there is one GPU", "transport: NCCL", "kernels: fused":
        assert fact in report


@pytest.mark.parametrize(("flags", "launcher"), [(["--ranks", 2], []), ([], TORCHRUN)], ids=["pool", "torchrun"])
def test_generate_says_why_two_ranks_use_the_cpu(folder, flags, launcher):
    report = generate(folder, *flags, launcher=launcher, **ONE_GPU)
    assert "device: cpu, 2 ranks" in report and "2 ranks need a GPU each, and torch sees 1" in report


def test_generate_uses_the_cpu_where_cuda_cant_start(folder):
    report = generate(folder, **ONE_GPU, **NO_KERNEL_RUNS)
    assert "device: cpu, 2 ranks" in report and "CUDA can't start on GPU 0" in report


def test_info_says_whether_cuda_can_start():
    assert "1, over NCCL" in python("-m", "sharded", "info", **ONE_GPU).stdout
    report = python("-m", "sharded", "info", **NO_KERNEL_RUNS).stdout
    assert "CUDA can't start on GPU 0" in report and "over NCCL" not in report


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl", "default"])
def test_torchrun_and_a_group_of_ones_own(folder, backend):
    result = python(*TORCHRUN, "-m", "tests.gpu.own_group", backend, folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = model.generate(torch.tensor([[3, 4]]), max_new_tokens=4).tolist()
    assert result.returncode == 0 and result.stdout.count(str(expected)) == 2, result.stderr


def test_two_ranks_on_one_gpu_are_told_the_cure(folder):
    result = python(*TORCHRUN, "-m", "tests.gpu.own_group", "nccl", folder, ONE_HOST="1", **ONE_GPU)
    assert result.returncode and "another rank uses cuda:0 too, but NCCL needs a GPU for each" in result.stderr


def test_set_device_leaves_a_context_and_asking_about_a_gpu_does_not():
    """The library relies on this to tell `set_device(0)` from no call at all."""
    code = "import torch; from sharded.compat import has_cuda_context as used; torch.cuda.current_device();"
    code += "torch.cuda.get_device_name(0); print(used(0)); torch.cuda.set_device(0); print(used(0))"
    assert python("-c", code).stdout.split() == ["False", "True"]


def total():
    return ShardedTensor.from_partial(torch.ones(1, device="cuda")).full_tensor().item()


def raise_on_rank_0(before):
    if before == "nothing":
        raise KeyError("boom")
    if before == "a failed kernel" and dist.get_rank() == 0:
        torch.ones(1, device="cuda")[torch.tensor([5], device="cuda")]
    if dist.get_rank() == 0:
        raise KeyError("boom")
    if before == "a collective":
        ShardedTensor.from_partial(torch.full((1,), 100.0, device="cuda")).full_tensor()
    elif before == "a broadcast":  # its source needs no peer to finish it
        dist.broadcast(torch.ones(1, device="cuda"), 1)


@pytest.mark.parametrize("before", ["a collective", "a broadcast", "a failed kernel"])
def test_a_pool_closes_unless_its_ranks_are_in_step(before):
    with start_gpu_ranks(2) as pool:
        assert pool.run(total) == [2, 2]
        with pytest.raises(KeyError, match="boom"):
            pool.run(raise_on_rank_0, "nothing")
        assert pool.run(total) == [2, 2]
        with pytest.raises(KeyError, match="boom") as raised:
            pool.run(raise_on_rank_0, before)
        assert "The pool is now closed" in str(raised.value.__cause__)


def sum_another_size():
    ShardedTensor.from_partial(torch.ones(1 + dist.get_rank(), device="cuda")).full_tensor()


def test_the_check_finds_a_disagreement_before_nccl_runs(monkeypatch):
    monkeypatch.setenv("SHARDED_CHECK", "1")
    with start_gpu_ranks(2) as pool:
        with pytest.raises(CollectiveError, match="ranks disagree"):
            pool.run(sum_another_size)
        assert pool.run(total) == [2, 2]


def come_late():
    time.sleep(120 * dist.get_rank())
    return total()


def test_the_timeout_ends_a_wait_in_nccl():
    with start_gpu_ranks(2, timeout=timedelta(seconds=8)) as pool:
        pool.run(total)
        with pytest.raises(CollectiveError, match="rank 0"):
            pool.run(come_late)


def test_a_pool_with_more_ranks_than_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.warns(RuntimeWarning, match="2 ranks need a GPU each"), Pool(2) as pool:
        assert pool.run(dist.get_backend) == ["gloo"] * 2
    with pytest.raises(ValueError, match="2 ranks need a GPU each"):
        Pool(2, device="cuda")
