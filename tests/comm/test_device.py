"""Which GPU a rank takes, on an imitation of a host with four."""

import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from sharded import ChunkShardingSpec, compat
from sharded.comm import Group, device
from sharded.models.decoding.joint import generate_jointly
from sharded.nn.weights import device_facts
from sharded.specs.placing import place
from sharded.tensor import factories
from tests.oracle import rank
from tests.ranks import on_ranks

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
BOTH = "cpu:gloo,cuda:nccl"


def gpu(index):
    return torch.device("cuda", index)


class Host(threading.local):
    """As in CUDA, each thread has its own current device, and `set_device` leaves a context for all to see."""

    current = 0

    def __init__(self, contexts):
        self.contexts = contexts

    def set_device(self, index):
        self.current = index
        self.contexts.add(index)

    @contextmanager
    def device(self, named):
        before, self.current = self.current, named.index
        yield
        self.current = before


@contextmanager
def on_a_host(count=4, local_rank="2"):
    host = Host(set())
    cuda = {"device_count": lambda: count, "is_available": lambda: True, "current_device": lambda: host.current}
    with (
        mock.patch.multiple(torch.cuda, **cuda, set_device=host.set_device, device=host.device),
        mock.patch.object(compat, "has_cuda_context", host.contexts.__contains__),
        mock.patch.object(device, "_decided", weakref.WeakKeyDictionary()),
        mock.patch.dict(os.environ, LOCAL_RANK=local_rank),
    ):
        yield host


def group_with(backends, process_group=None):
    with mock.patch.object(dist, "get_backend_config", return_value=backends):
        return Group(process_group or dist.group.WORLD)


def in_a_thread(function, *args):
    with ThreadPoolExecutor() as threads:
        return threads.submit(function, *args).result()


def assert_decided(expected):
    """For every kind of group and data, subgroups and other threads too."""
    subgroup = dist.new_group([0, 1])
    dist.all_reduce(torch.zeros(1, device=CPU))  # a rank must not destroy the group while its peer still connects
    for backends, process_group in (BOTH, None), ("cuda:nccl", None), ("cuda:nccl", subgroup):
        group = group_with(backends, process_group)
        assert group.default_device == in_a_thread(lambda group=group: group.default_device) == expected
        assert in_a_thread(group._c10d.wire, CPU) == (CPU if backends == BOTH else expected)
        assert group._c10d.wire(gpu(0)) == group._c10d.wire(gpu(3)) == expected
        assert in_a_thread(group.locate, CUDA) == expected and group.locate(gpu(0)) == gpu(0)
    dist.destroy_process_group(subgroup)


@on_ranks(2)
def test_local_rank_decides_and_becomes_the_current_device():
    with on_a_host() as host:
        assert_decided(gpu(2))
        assert host.current == 2
        host.set_device(1)
        assert_decided(gpu(2))
    with on_a_host(count=1):  # the launcher shows each rank its own
        assert_decided(gpu(0))
    with on_a_host(local_rank=""):
        assert_decided(gpu(rank()))
    with on_a_host(local_rank="first"), pytest.raises(ValueError, match="LOCAL_RANK is 'first'"):
        assert_decided(gpu(0))


@on_ranks(2, index=[0, 3])
def test_set_device_comes_before_local_rank_even_from_another_thread(index):
    with on_a_host() as host:
        host.set_device(index)
        assert_decided(gpu(index))
    with on_a_host() as host:
        in_a_thread(host.set_device, index)
        assert_decided(gpu(index))


@on_ranks(2)
def test_a_spec_or_a_model_comes_before_set_device():
    with on_a_host() as host:
        host.set_device(3)
        spec = ChunkShardingSpec(0, ["rank:0/cuda:1", "rank:1/cuda:0"])
        assert place(group_with(BOTH), spec, [4], torch.ones(4, device=CPU))[1] == gpu(1 - rank())
        assert_decided(gpu(1 - rank()))
        assert host.current == 3
    with on_a_host():
        model = SimpleNamespace(parameters=lambda: [SimpleNamespace(device=gpu(1))])
        assert device_facts(model, group_with(BOTH)) == {"kind of device": ["cuda"]}
        assert_decided(gpu(1))


@on_ranks(2)
def test_a_factory_takes_the_gpu_that_its_spec_names():
    def empty_on(*devices):
        spec = ChunkShardingSpec(0, [f"rank:{number}/{each}" for number, each in enumerate(devices)])
        with (
            mock.patch.object(factories, "group_for", return_value=group_with(BOTH)),
            mock.patch.object(torch.Tensor, "new_empty", return_value=torch.empty(2, device=CPU)) as new_empty,
        ):
            factories.empty(spec, 4)
        return new_empty.call_args.kwargs["device"]

    with on_a_host() as host:
        assert empty_on("cpu", "cpu") == CPU and not host.contexts
        assert empty_on("cuda:1", "cuda:3") == gpu(1 + 2 * rank())
        assert_decided(gpu(1 + 2 * rank()))


@on_ranks(2)
def test_a_placement_without_an_index_is_the_ranks_gpu_in_any_thread():
    with on_a_host():
        spec, like = ChunkShardingSpec(0, ["rank:0/cuda", "rank:1/cuda"]), torch.ones(4, device=CPU)
        assert in_a_thread(place, group_with(BOTH), spec, [4], like)[1] == gpu(2)


@on_ranks(2)
def test_the_groups_device_id_comes_first():
    bound = property(lambda group: gpu(1) if group is dist.group.WORLD else None, lambda group, value: None)
    with on_a_host() as host, mock.patch.object(dist.ProcessGroup, "bound_device_id", bound):
        host.set_device(3)
        assert group_with(BOTH).locate(gpu(2)) == gpu(2)
        assert_decided(gpu(1))


@on_ranks(2)
def test_a_group_without_nccl_leaves_cuda_alone():
    with on_a_host() as host:
        group = group_with("cpu:gloo,cuda:gloo")
        assert group.default_device == group._c10d.wire(gpu(1)) == CPU and not host.contexts


@on_ranks(2)
def test_generate_in_a_thread_runs_on_the_models_gpu_with_rank_0s_random_state():
    generators = [torch.Generator().manual_seed(10 * rank() + index) for index in range(4)]
    model = mock.Mock(
        nn.Module, named_modules=list, parameters=lambda: [SimpleNamespace(device=gpu(1 + rank()), is_cuda=True)]
    )

    def generate():
        return torch.cuda.current_device(), generators[1 + rank()].initial_seed()

    in_use = {"is_initialized": lambda: True, "is_current_stream_capturing": lambda: False}
    with on_a_host(), mock.patch.multiple(torch.cuda, default_generators=generators, **in_use):
        group = group_with("cpu:gloo")
        assert in_a_thread(generate_jointly, group, model, generate) == (1 + rank(), 1)
    assert [each.initial_seed() for each in generators] == [10 * rank() + index for index in range(4)]


@on_ranks(2)
def test_a_gpu_that_torch_has_bound_the_group_to_becomes_the_current_one():
    bound = property(lambda group: gpu(1), lambda group, value: None)
    for chosen, current in (None, 1), (0, 0), (3, 3):
        with on_a_host() as host, mock.patch.object(dist.ProcessGroup, "bound_device_id", bound):
            if chosen is not None:
                host.set_device(chosen)
            assert (group_with(BOTH).default_device, host.current) == (gpu(1), current)
