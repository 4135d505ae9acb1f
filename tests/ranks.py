"""Runs test functions on ranks that stay alive across tests: NCCL and CUDA with enough GPUs, else Gloo and the CPU."""

import importlib
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sharded import Pool
from tests import strict_nccl

# Three ranks without the extensions, and so without shared memory. They take the library's NCCL path: see strict_nccl.
PURE_TORCH = "3-pure-torch"
GLOO = "3-gloo"  # the same on the library's Gloo path, which differs in its reduce-scatter
EVERY_WORLD = (1, 2, 3, 4, PURE_TORCH)

_pools = {}


def pool_of(world):
    if world not in _pools or not _pools[world]._stop.alive:
        with mock.patch.dict(os.environ, {} if isinstance(world, int) else {"SHARDED_KERNELS": "0"}):
            _pools[world] = Pool(world if isinstance(world, int) else 3)
        if world == PURE_TORCH:
            _pools[world].run(strict_nccl.install)
    return _pools[world]


def close_pools():
    with ThreadPoolExecutor() as threads:  # each takes seconds to exit
        list(threads.map(Pool.close, _pools.values()))
    _pools.clear()


def device():
    return torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else torch.device("cpu")


def _run_body(module, name, arguments):
    torch.manual_seed(0)
    with device() if device().type == "cuda" else nullcontext():
        getattr(importlib.import_module(module), name).body(**arguments)


def on_ranks(*worlds, **cases):
    """Runs the test's body on every rank, once for each world and each value of the keyword arguments."""

    def decorate(body):
        def test(world, request):
            arguments = {name: request.getfixturevalue(name) for name in cases}
            pool_of(world).run(_run_body, body.__module__, body.__name__, arguments)

        test.body, test.__doc__ = body, body.__doc__
        for name, values in cases.items():
            test = pytest.mark.parametrize(name, values, ids=str)(pytest.mark.usefixtures(name)(test))
        return pytest.mark.parametrize("world", worlds or EVERY_WORLD)(test)

    return decorate
