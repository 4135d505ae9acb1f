"""Starting ranks on imitations of hosts: with GPUs that work or don't, and in containers."""

import os
import time
import warnings
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sharded import CollectiveError, Pool, ShardedTensor, compat, spawn
from sharded.cli import main, ranks
from sharded.cli.generate import peak_rss
from sharded.launch import cores, pool, progress, rank
from tests.forked import CONTEXT, forked_pool

WORKS = ""
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver by"
OLD_GPU = "CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors might be"
asked_for = {}  # what a rank would have done on real GPUs


@contextmanager
def host_with(*gpus):
    """Each GPU is the error that it gives. NCCL is Gloo underneath."""
    ones, init_process_group = torch.ones, dist.init_process_group

    def ones_on_a_gpu(*size, device=None):
        if device is not None and gpus[device.index]:
            raise RuntimeError(gpus[device.index])
        return ones(*size)

    def init_with_gloo(backend, **options):
        asked_for["backend"] = backend
        init_process_group("gloo", **options)

    with (
        mock.patch.multiple(dist, is_nccl_available=lambda: True, init_process_group=init_with_gloo),
        mock.patch.multiple(
            torch.cuda, device_count=lambda: len(gpus), set_device=partial(asked_for.__setitem__, "gpu")
        ),
        mock.patch.object(torch, "ones", ones_on_a_gpu),
    ):
        yield


def serve_on(gpus, *arguments):
    with host_with(*gpus):
        rank.serve(*arguments)


@contextmanager
def ranks_on(*gpus):
    with host_with(*gpus), mock.patch.multiple(pool, serve=partial(serve_on, gpus), _PROCESSES=CONTEXT):
        yield


def choices():
    return asked_for


def test_ranks_take_a_gpu_each_and_both_back_ends():
    with ranks_on(WORKS, WORKS, OLD_GPU), warnings.catch_warnings():
        warnings.simplefilter("error")
        for device in None, "cuda", torch.device("cuda"):
            assert spawn(choices, 2, device=device) == [
                {"gpu": each, "backend": "cpu:gloo,cuda:nccl"} for each in (0, 1)
            ]
        assert spawn(choices, 2, device="cpu") == [{"backend": "gloo"}] * 2


@pytest.mark.parametrize(
    ("gpus", "reason"),
    [
        ([OLD_DRIVER] * 2, r"GPU 0 \(The NVIDIA driver .* too old .*update the NVIDIA driver, or install a torch"),
        ([WORKS, OLD_GPU], r"GPU 1 \(CUDA error: no kernel image .* has no code for this GPU, so install a torch"),
        ([WORKS, "CUDA error: out of memory"], r"GPU 1 \(CUDA error: out of memory\); see nvidia-smi"),
        ([WORKS], "2 ranks need a GPU each, and torch sees 1"),
    ],
    ids=["old driver", "old GPU", "full GPU", "one GPU"],
)
def test_without_a_usable_gpu_each_all_ranks_use_the_cpu_and_say_why(gpus, reason):
    with ranks_on(*gpus):
        with pytest.warns(RuntimeWarning, match=reason):
            assert spawn(choices, 2) == [{"backend": "gloo"}] * 2
        with pytest.raises(ValueError, match=f"the device is 'cuda', but .*{reason}"):
            Pool(2, device="cuda")


def test_a_host_without_gpus_needs_no_warning():
    with ranks_on(), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert spawn(choices, 1) == [{"backend": "gloo"}]


@pytest.mark.parametrize(
    ("gpus", "asked", "started", "note"),
    [
        ([WORKS], None, 1, "there is one GPU, so nothing is split"),
        ([WORKS], 2, 2, "no GPU is used, because 2 ranks need a GPU each"),
        ([OLD_DRIVER], None, 2, "no GPU is used, because CUDA can't start on GPU 0"),
        ([], None, 2, "no GPU is used, because torch sees no GPU"),
    ],
)
def test_a_command_says_why_it_does_not_use_two_gpus(gpus, asked, started, note):
    with ranks_on(*gpus), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        started_pool, found = ranks._start(asked, None)
    with started_pool:
        assert started_pool.run(dist.get_world_size)[0] == started and found.startswith(note)


def test_info_counts_only_gpus_that_start(capsys):
    for gpus, expected in [
        ([OLD_DRIVER], "none that ranks can use, so they run on the CPU: CUDA can't start on GPU 0"),
        ([WORKS, OLD_GPU, WORKS], "1, over NCCL; CUDA can't start on GPU 1"),
        ([WORKS, WORKS], "2, over NCCL\n"),
    ]:
        with host_with(*gpus), mock.patch("sharded.kernels.native.cuda", None):
            assert main(["info"]) == 0
        assert f"GPUs:          {expected}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options",
    [
        *({"device": each} for each in ("gpu", "cuda:1", "", 0, torch.device("meta"))),
        *({"timeout": each} for each in (60, "60", timedelta(0), timedelta(seconds=-1), timedelta.max)),
    ],
    ids=str,
)
def test_a_bad_device_or_timeout_is_refused_by_name(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        spawn(os.getpid, 2, **options)


def come_late(seconds):
    time.sleep(seconds * dist.get_rank())
    return ShardedTensor.from_partial(torch.ones(1)).full_tensor().item()


def store_timeout():
    return dist.distributed_c10d._get_default_store().timeout


@pytest.mark.slow
def test_the_timeout_limits_each_collective(monkeypatch):
    monkeypatch.setattr(pool, "_GRACE_SECONDS", 0.3)
    with forked_pool(2, timeout=timedelta(seconds=3)) as started:
        assert started.run(come_late, 0) == [2, 2]
        with pytest.raises(CollectiveError, match=r"did not arrive.* timeout of 3 s"):
            started.run(come_late, 60)


@pytest.mark.parametrize("timeout", [None, timedelta(days=365)], ids=str)
def test_a_long_timeout_reaches_the_store_too(timeout):
    with forked_pool(2, timeout=timeout) as started:
        assert started.run(come_late, 0.2) == [2, 2]
        assert started.run(store_timeout) == [timeout or timedelta(minutes=30)] * 2


def serve_late(number, *arguments):
    time.sleep(60 * number)
    rank.serve(number, *arguments)


@pytest.mark.slow
def test_the_timeout_limits_the_start(monkeypatch):
    monkeypatch.setattr(pool, "_GRACE_SECONDS", 0.3)
    monkeypatch.setattr(pool, "serve", serve_late)
    with pytest.raises(CollectiveError, match="the ranks did not start together, with a timeout of 0:00:01"):
        forked_pool(2, timeout=timedelta(seconds=1))


def pose_as_nccl(gpu_state):
    """Gloo's asynchronous collectives only enqueue, as NCCL's do, and Gloo counts them in the same way."""

    def synchronize(device):
        if gpu_state == "failed" and dist.get_rank():
            raise RuntimeError("CUDA error: device-side assert triggered")
        time.sleep(60 * (gpu_state == "stuck"))

    dist.get_backend_config, torch.cuda.synchronize = lambda group: "cuda:nccl", synchronize
    progress.rank_gpu = lambda group: None
    compat.nccl_collective_count = lambda group: group._get_backend(
        torch.device("cpu")
    )._get_sequence_number_for_group()


def raise_on_rank_0(others_enqueue):
    subgroup = dist.new_group([0, 2])
    dist.all_reduce(torch.ones(1))
    if dist.get_rank() == 0:
        raise KeyError("boom")
    if others_enqueue and dist.get_rank() == 2:
        dist.all_reduce(torch.ones(1), group=subgroup, async_op=True)


def test_after_an_error_on_nccl_a_pool_lives_on_if_its_ranks_are_in_step():
    with forked_pool(3) as started:
        processes = started.run(os.getpid)
        started.run(pose_as_nccl, "idle")
        with pytest.raises(KeyError, match="boom"):
            started.run(raise_on_rank_0, False)
        assert started.run(os.getpid) == processes


@pytest.mark.parametrize(("gpu_state", "others_enqueue"), [("idle", True), ("stuck", False), ("failed", False)])
def test_and_otherwise_it_closes(gpu_state, others_enqueue, monkeypatch):
    monkeypatch.setattr(pool, "_GRACE_SECONDS", 1)
    with forked_pool(3) as started:
        started.run(pose_as_nccl, gpu_state)
        with pytest.raises(KeyError, match="boom"):
            started.run(raise_on_rank_0, others_enqueue)
        with pytest.raises(RuntimeError, match="closed, because a rank raised, and the ranks' GPUs"):
            started.run(os.getpid)


V1 = "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n0::/"
V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/", {"cpu.max": "25600000 100000\n"}, 64),
        ("0::/pod/app:1", {"pod/cpu.max": "650000 100000\n", "pod/app:1/cpu.max": "max 100000\n"}, 6),
        (V1, {"cpu/cpu.cfs_quota_us": "800000\n", **V1_PERIOD}, 8),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", **V1_PERIOD}, 64),
        ("0::/", {"cpu.max": ""}, 64),
        (None, {}, 64),
    ],
)
def test_a_cgroups_quota_limits_the_cores(own, files, expected, tmp_path, monkeypatch):
    for name, text in (files | ({"own": own} if own else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(cores, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    assert cores.available_cores() == expected


def serve_with_a_quota(*arguments):
    os.environ.pop("OMP_NUM_THREADS", None)
    torch.set_num_threads(64)
    with mock.patch.object(rank, "available_cores", return_value=7):
        rank.serve(*arguments)


def test_ranks_divide_the_quota(monkeypatch):
    monkeypatch.setattr(pool, "serve", serve_with_a_quota)
    with forked_pool(2) as started:
        assert started.run(torch.get_num_threads) == [3, 3]


@pytest.mark.parametrize("status", ["VmRSS:\t1 kB\n", FileNotFoundError()], ids=["no VmHWM", "no /proc"])
def test_peak_memory_without_vmhwm(status):
    held = torch.ones(64 << 20, dtype=torch.uint8)
    with mock.patch.object(Path, "read_text", side_effect=[status]):
        assert held.nbytes < peak_rss() < 1 << 40
