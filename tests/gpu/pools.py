"""Ranks with CUDA tensors, on however many GPUs there are. With a GPU, this has not run yet."""

import faulthandler
import os
import warnings

import torch
import torch.distributed as dist

from sharded import Pool

NCCL_START_SECONDS = 45


def _rejoin_as_separate_hosts(store):
    """NCCL refuses two ranks of one host on one GPU. With their own host ids, they talk over loopback instead."""
    rank, size = dist.get_rank(), dist.get_world_size()
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE="1")
    faulthandler.dump_traceback_later(NCCL_START_SECONDS, exit=True)  # a failing NCCL may hang rather than raise
    dist.destroy_process_group()
    dist.init_process_group("nccl", store=dist.FileStore(store, size), rank=rank, world_size=size)
    ones = torch.ones(1, device="cuda")
    dist.all_reduce(ones)
    assert ones.item() == size
    faulthandler.cancel_dump_traceback_later()


def start_gpu_ranks(size, folder):
    """NCCL with a GPU each; or NCCL on one GPU; or, with a warning, Gloo."""
    pool = Pool(size)
    if pool.run(dist.get_backend)[0] == "nccl":
        return pool
    try:
        pool.run(_rejoin_as_separate_hosts, str(folder / "store"))
    except Exception as error:
        warnings.warn(f"NCCL did not start with {size} ranks on one GPU, so they use Gloo: {error}", stacklevel=1)
        pool.close()
        return Pool(size)
    return pool
