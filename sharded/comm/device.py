"""Which GPU this rank uses. It is decided once, because CUDA's current device differs from thread to thread."""

import os
import threading
import weakref

import torch
import torch.distributed as dist

from sharded import compat

# By the default group, so that all subgroups share the decision, and a program that starts over decides anew.
_decided: weakref.WeakKeyDictionary[dist.ProcessGroup, torch.device] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def rank_gpu(process_group: dist.ProcessGroup, named: torch.device | None = None) -> torch.device:
    """The GPU from which this rank talks to `process_group`. Never communicates.

    `named` is the GPU of a spec, a model or a tensor. It counts only if nothing has been decided yet.
    """
    world = dist.group.WORLD or process_group
    if world not in _decided:
        with _lock:
            if world not in _decided:
                bound = process_group.bound_device_id or world.bound_device_id
                _decided[world] = _follow(bound) if bound else _decide(named)
    return process_group.bound_device_id or _decided[world]  # torch lets a bound group use no other


def _follow(bound: torch.device) -> torch.device:
    """Torch 2.16 binds each NCCL group to a GPU by itself, but leaves a bare "cuda" meaning the first."""
    if bound.index and torch.cuda.current_device() == 0 and not compat.has_cuda_context(0):
        torch.cuda.set_device(bound.index)
    return bound


def _decide(named: torch.device | None) -> torch.device:
    if named is not None and named.index is not None:
        return named
    index = torch.cuda.current_device()
    if index == 0:  # as it is in every thread until someone sets it
        index = _without_a_current_gpu()
        torch.cuda.set_device(index)  # so that the user's own "cuda" means this GPU too
    return torch.device("cuda", index)


def _without_a_current_gpu() -> int:
    """`set_device(0)`, or any `set_device` in another thread, shows only in the context that it left on its GPU."""
    count = torch.cuda.device_count()
    in_use = [index for index in range(count) if compat.has_cuda_context(index)]
    if len(in_use) == 1:
        return in_use[0]
    local_rank = os.environ.get("LOCAL_RANK", "").strip() or str(dist.get_rank())
    if not local_rank.isdecimal():
        raise ValueError(f"LOCAL_RANK is {local_rank!r}, but must be this rank's number on its host, such as 0")
    return int(local_rank) % count  # some launchers show each rank its own GPU alone
