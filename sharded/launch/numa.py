"""Keeps each rank on the CPUs of one NUMA node.

Linux takes a page from the node of the thread that first writes it, and from the next node once that one is full. So
the memory follows the threads with no policy of ours. Binding it would kill a rank whose weights outgrow its node.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sharded.launch.cores import available_cores

SYSFS = Path("/sys")
OWN_MAPPINGS = Path("/proc/self/numa_maps")
_OPENMP_BINDINGS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY", "KMP_HW_SUBSET")

Cpus = frozenset[int]


class Place(NamedTuple):
    cpus: Cpus
    cores: int  # that a rank may keep busy. It is the same for all, since they wait for the slowest.


class Host(NamedTuple):
    """A host with several nodes, as the process that starts the ranks finds it."""

    sysfs: Path
    nodes: dict[int, Cpus]  # only the CPUs that this process may use, and only the nodes that have some
    cores: int

    @staticmethod
    def find() -> Host | None:
        """None if there is only one node to use, or the user has said where threads or memory go."""
        if not hasattr(os, "sched_getaffinity") or any(map(os.environ.get, _OPENMP_BINDINGS)):
            return None
        allowed, nodes = os.sched_getaffinity(0), {}
        try:
            for file in SYSFS.glob("devices/system/node/node[0-9]*/cpulist"):
                if cpus := _cpus_in(file.read_text()) & allowed:
                    nodes[int(file.parent.name.removeprefix("node"))] = cpus
        except (OSError, ValueError):
            return None
        if len(nodes) < 2 or _has_memory_policy():
            return None
        return Host(SYSFS, dict(sorted(nodes.items())), available_cores())

    def place_on_cpus(self, rank: int, ranks: int) -> Place | None:
        """With nodes to spare, a rank gets several neighbours, which would otherwise idle."""
        nodes = list(self.nodes.values())
        width = max(1, len(nodes) // ranks)
        sharers = {Cpus().union(*nodes[start : start + width]): 0 for start in range(0, len(nodes), width)}
        for _ in range(ranks):  # each goes where it gets the most CPUs
            sharers[max(sharers, key=lambda cpus: len(cpus) / (sharers[cpus] + 1))] += 1
        return self._place(rank, [cpus for cpus, count in sharers.items() for _ in range(count)])

    def place_by_gpu(self, rank: int, ranks: int) -> Place | None:
        """It starts CUDA, so only a rank asks."""
        return self._place(rank, [self.nodes.get(self._node_of_gpu(index), Cpus()) for index in range(ranks)])

    def _node_of_gpu(self, index: int) -> int:
        """It is -1 if unknown, as in many virtual machines."""
        gpu: Any = torch.cuda.get_device_properties(index)
        address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        try:
            return int((self.sysfs / "bus/pci/devices" / address / "numa_node").read_text())
        except (OSError, ValueError):
            return -1

    def _place(self, rank: int, cpus_by_rank: Sequence[Cpus]) -> Place | None:
        """None for all ranks if one would have fewer CPUs than threads."""
        fewest = min(len(cpus) // cpus_by_rank.count(cpus) for cpus in cpus_by_rank)
        if fewest < _users_threads():
            return None
        return Place(cpus_by_rank[rank], min(fewest, self.cores // len(cpus_by_rank)))

    def move_to(self, place: Place) -> None:
        """Moves all threads of this process, unless it began there or the user's script has moved it."""
        if os.sched_getaffinity(0) != Cpus().union(*self.nodes.values()):
            return
        with suppress(OSError):
            for thread in os.listdir("/proc/self/task"):
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), place.cpus)


@contextmanager
def starting_at(place: Place | None) -> Iterator[None]:
    """A process inherits the CPUs of the thread that starts it, so it is in its place before its first import."""
    if place is None:
        yield
        return
    before = os.sched_getaffinity(0)
    try:
        with suppress(OSError):  # a sandbox may forbid it, which costs only speed
            os.sched_setaffinity(0, place.cpus)
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, before)


def _cpus_in(text: str) -> Cpus:
    """Reads a list such as "0-3,8-11", which is empty for a node that has only memory."""
    ranges = [each.split("-") for each in text.strip().split(",") if each]
    return Cpus(cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1))


def _has_memory_policy() -> bool:
    """Such as that of `numactl --interleave`. Each mapping's line has the process's policy after its address."""
    try:
        with OWN_MAPPINGS.open("rb") as mappings:
            return mappings.readline().split()[1] not in (b"default", b"local")
    except (OSError, IndexError):
        return False


def _users_threads() -> int:
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(1, int(outermost)) if outermost.isdecimal() else 1
