"""Makes the default process group, on GPUs if every rank can use one."""

import atexit
import os
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from sharded.comm.device import rank_gpu
from sharded.comm.group import raise_unread_differences

DEVICES = ("cpu", "cuda")
# With both, CPU tensors and the library's own short messages never wait for a GPU.
GPU_BACKENDS = "cpu:gloo,cuda:nccl"
_SHORTEST_TIMEOUT = timedelta(milliseconds=1)
_LONGEST_TIMEOUT = timedelta(days=365)
_OTHER_TORCH = "install a torch that fits (https://pytorch.org/get-started/locally/)"


def checked_device(device: Any) -> str | None:
    if device is None:
        return None
    if not isinstance(device, str | torch.device) or str(device) not in DEVICES:
        raise ValueError(
            f"device must be 'cpu' or 'cuda', not {device!r}; to pick the ranks' GPUs, set CUDA_VISIBLE_DEVICES"
        )
    return str(device)


def checked_timeout(timeout: Any) -> timedelta:
    if timeout is None:
        return dist.default_pg_timeout
    if not isinstance(timeout, timedelta):
        raise ValueError(f"timeout must be a datetime.timedelta, such as timedelta(seconds=60), not {timeout!r}")
    if not _SHORTEST_TIMEOUT <= timeout <= _LONGEST_TIMEOUT:
        raise ValueError(f"timeout must be between a millisecond and 365 days, not {timeout}")
    return timeout


def why_too_few_gpus(ranks: int) -> str:
    """Why this host can't give so many ranks a GPU each, or "" if it may. This doesn't start CUDA."""
    if not dist.is_nccl_available():
        return f"torch {torch.__version__} was built without CUDA and NCCL; to use GPUs, {_OTHER_TORCH}"
    count = torch.cuda.device_count()
    if count == 0:
        return "torch sees no GPU"
    if count < ranks:
        return f"{ranks} ranks need a GPU each, and torch sees {count}; start at most {count} to use GPUs"
    return ""


def why_unusable(index: int) -> str:
    """Why this GPU can't run torch's kernels, or "". Torch counts GPUs that it can't start, so this runs one."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they say at length what the error does
            torch.ones(1, device=torch.device("cuda", index)).item()
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        cause = first_line.partition(". ")[0]
        if not cause:
            cause = type(error).__name__
        if "driver" in cause:
            cure = f"torch was built for CUDA {torch.version.cuda}, so update the NVIDIA driver, or {_OTHER_TORCH}"
        elif "kernel image" in cause:
            cure = f"torch {torch.__version__} has no code for this GPU, so {_OTHER_TORCH}"
        else:
            cure = "see nvidia-smi, or hide this GPU with CUDA_VISIBLE_DEVICES"
        return f"CUDA can't start on GPU {index} ({cause}); {cure}"
    return ""


def _first_gpu_obstacle(store: dist.Store, rank: int, world_size: int, local_rank: int, local_ranks: int) -> str:
    """Why the first rank that can't use its GPU can't, or "" if all can. Every rank gets the same answer."""
    own_obstacle = why_too_few_gpus(local_ranks)
    if not own_obstacle:
        own_obstacle = why_unusable(local_rank)
    obstacles = dist.PrefixStore("sharded/gpu", store)
    obstacles.set(str(rank), "!" + own_obstacle)  # the prefix keeps the value from being empty
    for peer in range(world_size):
        if obstacle := obstacles.get(str(peer)).decode().removeprefix("!"):
            return obstacle
    return ""


def join_group(
    store: dist.Store,
    rank: int,
    world_size: int,
    *,
    local_rank: int,
    local_ranks: int,
    device: str | None,
    timeout: timedelta,
) -> str:
    """Makes this process a rank of the default process group.

    Returns why the ranks are on the CPU, or "" if they are on GPUs or were asked not to be.
    """
    store.set_timeout(timeout)  # torch does this only for stores that it makes
    obstacle = ""
    if device != "cpu":
        # All ranks must choose alike, also where one GPU is faulty or one host has none.
        obstacle = _first_gpu_obstacle(store, rank, world_size, local_rank, local_ranks)
    if obstacle and device == "cuda":
        raise ValueError(f"the device is 'cuda', but {obstacle}")
    on_gpus = device != "cpu" and not obstacle
    if on_gpus:
        torch.cuda.set_device(local_rank)
    dist.init_process_group(
        GPU_BACKENDS if on_gpus else "gloo", store=store, rank=rank, world_size=world_size, timeout=timeout
    )
    if on_gpus:
        rank_gpu(dist.group.WORLD, torch.device("cuda", local_rank))  # type: ignore[arg-type]
    return obstacle


def is_launched() -> bool:
    """Whether a launcher such as torchrun started this process as a rank."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def join_launchers_group(device: str | None) -> str:
    """As `join_group`, with what the launcher has told this process."""
    store, rank, world_size = next(dist.rendezvous("env://"))
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    place = {"local_rank": local_rank, "local_ranks": int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))}
    return join_group(store, rank, world_size, **place, device=device, timeout=dist.default_pg_timeout)


def join_if_launched() -> None:
    """A script that was written for one process, or for a trainer, makes no group before it loads its model."""
    if is_launched() and not dist.is_initialized():
        join_launchers_group(None)
        atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        raise_unread_differences()
        dist.destroy_process_group()
