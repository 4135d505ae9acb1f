"""Prints the last table of docs/performance.md. Its figures come from the planner's model, and none is measured."""

import torch

from sharded import Mesh, MeshShardingSpec, plan_reshard
from sharded.layout.moves import received

HIDDEN, LAYERS, DTYPE, TOKENS = 8192, 80, torch.bfloat16, 1024
SUMS = 2 * LAYERS + 1  # after each attention block and MLP, and after the embedding
RANKS_A_HOST = 8
BANDWIDTH = {"host": 1e10, "local": 2e11}


def bytes_a_token(mesh: Mesh, pending: tuple[str, ...], splits: dict, **costs: dict) -> tuple[int, int]:
    """What a rank receives for a token of its model: in all, and in steps that cross hosts."""
    shape = (TOKENS * (mesh.shape[0] if splits else 1), HIDDEN)
    source, target = MeshShardingSpec(mesh, splits, pending=pending), MeshShardingSpec(mesh, splits)
    plan = plan_reshard(shape, source, target, dtype=DTYPE, **costs)
    between = sum(max(received(step._move)) for step in plan.steps if 0 in step.axes and mesh.shape[0] > 1)
    return tuple(elements * DTYPE.itemsize * SUMS // TOKENS for elements in (plan.received, between))


def table() -> str:
    lines = [
        "| Ranks | Hosts | One model | across hosts | across hosts, in stages | A model on each host |",
        "|---:|---:|---:|---:|---:|---:|",
    ]
    for ranks in (2**power for power in range(3, 11)):
        mesh = Mesh((ranks // RANKS_A_HOST, RANKS_A_HOST), names=tuple(BANDWIDTH))
        flat = bytes_a_token(mesh, mesh.names, {})
        _, staged = bytes_a_token(mesh, mesh.names, {}, bandwidth=BANDWIDTH)
        replicas, _ = bytes_a_token(mesh, ("local",), {0: "host"})
        lines.append("| " + " | ".join(f"{n:,}" for n in (ranks, mesh.shape[0], *flat, staged, replicas)) + " |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
