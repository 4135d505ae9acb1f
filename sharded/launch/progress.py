"""Shows whether ranks are in step after one of them raised.

A collective on the host ends only once every rank has entered it. NCCL merely enqueues, so a rank may have returned
from one that its peer never started, and which would pair with that peer's next.
"""

import torch
import torch.distributed as dist

from sharded import compat
from sharded.comm.device import rank_gpu

# For each NCCL group that a rank is in, by its name and members: how many collectives the rank has enqueued.
Progress = dict[tuple[str, tuple[int, ...]], int]


def report() -> Progress:
    """Runs on each rank. It returns once the GPU is idle, and raises if a kernel has failed there."""
    groups = [group for group in compat.live_process_groups() if "nccl" in dist.get_backend_config(group)]
    if groups:
        torch.cuda.synchronize(rank_gpu(groups[0]))
    progress: Progress = {}
    for group in groups:
        members = tuple(dist.get_process_group_ranks(group))
        progress[group.group_name, members] = compat.nccl_collective_count(group)
    return progress


def are_in_step(reports: list[Progress]) -> bool:
    """Whether the members of each group have enqueued equally many collectives. `reports` is in rank order."""
    for progress in reports:
        for (name, members), count in progress.items():
            if any(reports[member].get((name, members)) != count for member in members):
                return False
    return True
