"""Ranks over NCCL, on however many GPUs there are."""

import os
from unittest import mock

import torch

from sharded import Pool
from sharded.launch import joining, pool, rank


def pose_as_own_host(number):
    """NCCL refuses two ranks of one host on one GPU. With their own host ids, they talk over loopback instead."""
    os.environ.update(NCCL_HOSTID=f"rank-{number}", NCCL_IB_DISABLE="1", NCCL_SOCKET_IFNAME="lo")


def _serve_on_a_shared_gpu(number, *arguments):
    def join_group(*args, local_rank, local_ranks, **options):
        return joining.join_group(*args, local_rank=local_rank % torch.cuda.device_count(), local_ranks=1, **options)

    pose_as_own_host(number)
    with mock.patch.object(rank, "join_group", join_group):
        rank.serve(number, *arguments)


def start_gpu_ranks(size, **options):
    if torch.cuda.device_count() >= size:
        return Pool(size, device="cuda", **options)
    with (
        mock.patch.object(pool, "serve", _serve_on_a_shared_gpu),
        mock.patch.object(joining, "why_too_few_gpus", return_value=""),
    ):
        return Pool(size, device="cuda", **options)
