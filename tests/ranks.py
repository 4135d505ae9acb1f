"""Runs test functions on ranks that stay alive across tests: on the CPU, or with `--device cuda` on GPUs."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from sharded import Pool
from sharded.comm import group_of
from tests import strict_nccl
from tests.forked import preloaded_pool
from tests.gpu.pools import start_gpu_ranks
from tests.gpu.toolkit import needs_gpu

# Three ranks without the extensions, and so without shared memory. They take the library's NCCL path: see strict_nccl.
PURE_TORCH = "3-pure-torch"
GLOO = "3-gloo"  # the same on the library's Gloo path, which differs in its reduce-scatter
EVERY_WORLD = (1, 2, 3, 4, PURE_TORCH)
EXHAUSTIVE = (pytest.mark.slow, pytest.mark.exhaustive)
LONG = (*EXHAUSTIVE, pytest.mark.long)

options = {"device": "cpu"}  # conftest.py sets it
_pools = {}


def _start(world, device):
    if device == "cuda":
        return start_gpu_ranks(world)
    if isinstance(world, int):
        return preloaded_pool(world)
    pool = preloaded_pool(3, SHARDED_KERNELS="0")
    if world == PURE_TORCH:
        pool.run(strict_nccl.install)
    return pool


def pool_of(world, device=None):
    key = world, (device or options["device"]) if isinstance(world, int) else "cpu"
    if key not in _pools or not _pools[key]._stop.alive:
        _pools[key] = _start(*key)
    return _pools[key]


def close_pools():
    with ThreadPoolExecutor() as threads:  # ranks that didn't fork take seconds to exit
        list(threads.map(Pool.close, _pools.values()))
    _pools.clear()


def device():
    return group_of(None).default_device


def _run_body(module, name, arguments):
    torch.manual_seed(0)
    with device() if device().type == "cuda" else nullcontext():
        getattr(importlib.import_module(module), name).body(**arguments)
    if device().type == "cuda":
        torch.cuda.synchronize()  # so that a failed kernel fails its own test


def one_is_quick(*worlds):
    """For `parametrize`. `make test` runs each test on 3 ranks if it can, whose shards are uneven, or else on one
    other world. CI adds the last of the others, unless the test or its case is slow. `make test-all` adds them all."""
    quick = 3 if 3 in worlds else next((world for world in worlds if world != 1), 1)
    others = [world for world in worlds if world != quick]
    marks = dict.fromkeys(others, EXHAUSTIVE) | dict.fromkeys(others[-1:], pytest.mark.slow)
    return [pytest.param(world, marks=marks.get(world, ())) for world in worlds]


def _marked_except(marks, values, kept):
    assert all(each in values for each in kept), f"{kept} are not all among the test's values"
    return [pytest.param(value, marks=() if value in kept else marks) for value in values]


def slow_except(values, *quick):
    """For a parameter whose other values repeat the test. `make test` leaves those out."""
    return _marked_except(pytest.mark.slow, values, quick)


def exhaustive_except(values, *always):
    """The same for a slow test. CI runs only a sample of its other values."""
    return _marked_except(EXHAUSTIVE, values, always)


def _on(device, worlds, cases):
    def decorate(body):
        def test(world, request):
            arguments = {name: request.getfixturevalue(name) for name in cases}
            pool_of(world, device).run(_run_body, body.__module__, body.__name__, arguments)

        test.body, test.__doc__ = body, body.__doc__
        for name, values in cases.items():
            test = pytest.mark.parametrize(name, values, ids=str)(pytest.mark.usefixtures(name)(test))
        return pytest.mark.parametrize("world", one_is_quick(*worlds or EVERY_WORLD))(test)

    return decorate


def on_ranks(*worlds, **cases):
    """Runs the test's body on every rank, once for each world and each value of the keyword arguments."""
    return _on(None, worlds, cases)


def on_cpus(*worlds, **cases):
    """As `on_ranks`, for a test that stays on the CPU, as one must whose error would be an assertion on a GPU."""
    return _on("cpu", worlds, cases)


def on_gpus(*sizes, **cases):
    """As `on_ranks`, for a test that needs a GPU."""
    return lambda body: needs_gpu(_on("cuda", sizes, cases)(body))
