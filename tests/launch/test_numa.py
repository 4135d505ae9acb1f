"""Ranks on imitations of hosts with several NUMA nodes."""

import os
from multiprocessing import forkserver
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from sharded.launch import numa, pool, rank
from tests.commands import python
from tests.forked import forked_pool
from tests.launch.test_hosts import WORKS, host_with, ranks_on

OWN = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
pytestmark = pytest.mark.skipif(len(OWN) < 2, reason="it needs Linux, and a CPU for each of two nodes")
HALVES = [OWN[: len(OWN) // 2], OWN[len(OWN) // 2 :]]
FOUR = ["0-3", "4-7", "8-11", "12-15"]


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"{text}\n")


@pytest.fixture
def with_nodes(tmp_path, monkeypatch):
    for name in "OMP_NUM_THREADS", *numa._OPENMP_BINDINGS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(numa, "SYSFS", tmp_path)
    monkeypatch.setattr(numa, "OWN_MAPPINGS", tmp_path / "numa_maps")
    write(numa.OWN_MAPPINGS, "55ec2d704000 default file=/usr/bin/python mapped=2 N0=2")

    def imitate(*nodes):
        for index, cpus in enumerate(nodes):
            text = cpus if isinstance(cpus, str) else ",".join(map(str, cpus))
            write(tmp_path / f"devices/system/node/node{index}/cpulist", text)

    return imitate


def places(ranks, allowed=range(16), cores=16):
    with (
        mock.patch.object(os, "sched_getaffinity", return_value=set(allowed)),
        mock.patch.object(numa, "available_cores", return_value=cores),
    ):
        host = numa.Host.find()
    found = [host and host.place_on_cpus(each, ranks) for each in range(ranks)]
    return [(min(each.cpus), max(each.cpus), each.cores) for each in found] if any(found) else None


@pytest.mark.parametrize(
    "nodes, ranks, expected",
    [
        (["0-15"], 2, None),
        (["0-15", ""], 2, None),
        (["0-7", "what"], 2, None),
        (["0-7", "", "8-15"], 2, [(0, 7, 8), (8, 15, 8)]),
        (["0-3,8-11", "4-7,12-15"], 2, [(0, 11, 8), (4, 15, 8)]),
        (["0-7", "8-15"], 3, [(0, 7, 4), (0, 7, 4), (8, 15, 4)]),
        (["0-7", "8-15"], 17, None),
        (["0-1", "2-15"], 2, [(2, 15, 7), (2, 15, 7)]),
        (FOUR, 1, [(0, 15, 16)]),
        (FOUR, 2, [(0, 7, 8), (8, 15, 8)]),
        (FOUR, 3, [(0, 3, 4), (4, 7, 4), (8, 11, 4)]),
        (list(map(str, range(12))), 6, [(start, start + 1, 2) for start in range(0, 12, 2)]),
    ],
    ids=str,
)
def test_ranks_are_dealt_to_nodes(nodes, ranks, expected, with_nodes):
    with_nodes(*nodes)
    assert places(ranks) == expected


def test_ranks_stay_within_the_users_cpus_and_quota(with_nodes):
    with_nodes(*FOUR)
    assert places(2, allowed=range(4, 7)) is None
    assert places(2, allowed=range(6, 10)) == [(6, 7, 2), (8, 9, 2)]
    assert places(2, cores=6) == [(0, 7, 3), (8, 15, 3)]


@pytest.mark.parametrize(
    "name, value, places_them",
    [
        ("OMP_NUM_THREADS", "8,2", True),
        ("OMP_NUM_THREADS", "9", False),
        ("OMP_PROC_BIND", "false", False),
        ("KMP_AFFINITY", "compact", False),
    ],
)
def test_the_users_openmp_settings_hold(name, value, places_them, with_nodes, monkeypatch):
    with_nodes("0-7", "8-15")
    monkeypatch.setenv(name, value)
    assert bool(places(2)) == places_them


@pytest.mark.parametrize("policy", ["interleave:0-1", "bind:1", "prefer (many):0-1"])
def test_the_users_memory_policy_holds(policy, with_nodes):
    with_nodes("0-7", "8-15")
    write(numa.OWN_MAPPINGS, f"55ec2d704000 {policy} file=/usr/bin/python")
    assert places(2) is None


def cpus_of_all_threads():
    torch.ones(1 << 20).sum()
    return sorted(set().union(*(os.sched_getaffinity(int(each)) for each in os.listdir("/proc/self/task"))))


def memory_policy():
    return Path("/proc/self/numa_maps").read_text().split()[1] if os.path.exists("/proc/self/numa_maps") else None


def test_all_threads_of_a_rank_are_on_its_node_and_its_memory_is_not_bound(with_nodes):
    forkserver.ensure_running()  # or it would start in a rank's place, and pass that on to later tests' ranks
    with_nodes(HALVES[0], "", HALVES[1])
    with forked_pool(2) as started:
        assert started.run(cpus_of_all_threads) == HALVES
        assert started.run(memory_policy) == [memory_policy()] * 2
        assert max(started.run(torch.get_num_threads)) <= len(HALVES[0])
    assert sorted(os.sched_getaffinity(0)) == OWN


def serve_by_gpus(*arguments):
    def properties(index):
        return SimpleNamespace(pci_domain_id=0, pci_bus_id=0x1A + index, pci_device_id=0)

    with host_with(WORKS, WORKS), mock.patch.object(torch.cuda, "get_device_properties", properties):
        rank.serve(*arguments)


@pytest.mark.parametrize("nodes, expected", [([1, 0], HALVES[::-1]), ([0, -1], [OWN, OWN])], ids=["known", "unknown"])
def test_a_rank_goes_to_its_gpus_node(nodes, expected, with_nodes, tmp_path):
    with_nodes(*HALVES)
    for bus, node in zip(["1a", "1b"], nodes, strict=True):
        write(tmp_path / f"bus/pci/devices/0000:{bus}:00.0/numa_node", node)
    with ranks_on(WORKS, WORKS), mock.patch.object(pool, "serve", serve_by_gpus), pool.Pool(2) as started:
        assert started.run(cpus_of_all_threads) == expected


SCRIPT = """
import os, sys, pathlib
AT_START = sorted(os.sched_getaffinity(0))
import sharded

def where():
    return AT_START

if __name__ == "__main__":
    numa = sharded.launch.numa
    numa.SYSFS, numa.OWN_MAPPINGS = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[1], "numa_maps")
    print(sharded.spawn(where, 2, device="cpu"))
"""


@pytest.mark.slow
def test_a_rank_is_on_its_node_before_it_imports_anything(with_nodes, tmp_path):
    with_nodes(*HALVES)
    write(tmp_path / "script.py", SCRIPT)
    result = python(tmp_path / "script.py", tmp_path)
    assert result.stdout.strip() == str(HALVES), result.stderr
