"""Gloo groups that a test may break."""

import os
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sharded import ShardedTensor, trace
from sharded.comm import settings
from sharded.comm.transports import shared_file

TRANSPORTS = ["gloo"] if shared_file.why_unavailable() else ["shm", "gloo"]
# For tests in which one rank raises, since over Gloo it first waits seconds for the others.
ONE_QUICK_TRANSPORT = [TRANSPORTS[0], *(pytest.param(each, marks=pytest.mark.slow) for each in TRANSPORTS[1:])]


def sum_ones(group, size=4, dtype=torch.float32):
    """Returns the transport that it took."""
    with trace() as traced:
        total = ShardedTensor.from_partial(torch.ones(size, dtype=dtype, device="cpu"), group).full_tensor()
    assert total.eq(dist.get_world_size(group)).all()
    return traced.events[0].transport


def connect(group, transport, checks=False):
    with (
        mock.patch.dict(os.environ, SHARDED_TRANSPORT="auto" if transport == "shm" else "torch"),
        mock.patch.object(settings, "CHECKING", checks),
    ):
        assert sum_ones(group) == transport


@contextmanager
def new_group(transport=None, checks=False):
    """With no `transport`, it has run no collective yet."""
    dist.barrier()
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=60))
    if transport:
        connect(group, transport, checks)
    yield group
    dist.barrier()
    dist.destroy_process_group(group)
