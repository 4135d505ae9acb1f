"""Runs many mixed collectives with random delays, and then growing sequences. Every result is checked.

It fails if a rank's memory or file descriptors grow after the warm-up. Linux only: it reads /proc.
"""

import argparse
import ctypes
import gc
import os
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

import sharded
from sharded.comm import Group, group_of
from sharded.kernels.norm import Norm

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64)
KINDS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "fused norm", "share")
WARM_UP = 0.5  # of a run; the caches of plans and layouts fill in that time
ALLOWED_GROWTH = 8 << 20


def collective(group: Group, step: int, seed: int) -> None:
    """Every rank draws the same case. Values are small integers, whose sums are exact in each dtype."""
    draw = random.Random(f"{seed} {step}")
    kind, dim, rank, ranks = draw.choice(KINDS), draw.randrange(2), group.rank, group.size
    dtype = torch.float32 if kind == "fused norm" else draw.choice(DTYPES)
    shape = [draw.randrange(4), draw.randrange(12), draw.randint(1, 40)]
    if draw.random() < 0.005:
        shape = [2, draw.randint(200, 600), draw.randint(200, 600)]  # this streams through shared memory
    spans = list(pairwise([0, *sorted(draw.randint(0, shape[dim]) for _ in range(ranks - 1)), shape[dim]]))
    spans = tuple(draw.sample(spans, ranks))
    base = torch.randint(-20, 20, shape, generator=torch.Generator().manual_seed(step)).to(group.default_device, dtype)
    term, total = base + rank, base * ranks + sum(range(ranks))

    def part(tensor: torch.Tensor, owner: int = rank) -> torch.Tensor:
        return tensor.narrow(dim, spans[owner][0], spans[owner][1] - spans[owner][0])

    if kind == "all_reduce":
        right = torch.equal(group.reduce(term, "soak"), total)
    elif kind == "reduce_scatter":
        right = torch.equal(group.reduce(term, "soak", dim, spans), part(total))
    elif kind == "all_gather":
        right = torch.equal(group.all_gather(part(base), dim, spans, "soak"), base)
    elif kind == "all_to_all":
        incoming = [torch.empty_like(part(base)) for _ in range(ranks)]
        group.exchange([part(term, peer) for peer in range(ranks)], incoming, base, kind, "soak")
        right = all(torch.equal(piece, part(base) + peer) for peer, piece in enumerate(incoming))
    elif kind == "broadcast":
        right = torch.equal(group.broadcast(term, step % ranks, "soak"), base + step % ranks)
    elif kind == "fused norm":
        norm = Norm(False, (shape[-1],), None, None, 1e-5)
        normed, added = group.reduce_add_norm(term, dim, spans, part(base), norm, True, "soak")
        expected = F.rms_norm(total + base, shape[-1:], eps=1e-5)
        right = torch.equal(added, part(total + base)) and torch.allclose(normed, expected, atol=1e-5)
    else:
        right = group.all_gather_json([step] * rank * shape[2]) == [[step] * peer * shape[2] for peer in range(ranks)]
    if not right:
        raise AssertionError(f"step {step}: {kind} of {dtype} {shape}, dim {dim} as {spans}, is wrong on rank {rank}")


def sequence(group: Group, step: int, seed: int) -> None:
    """Attention over a cache that is one token longer each time, and a norm over as many tokens."""
    generator, spec = torch.Generator().manual_seed(seed + step), sharded.ChunkShardingSpec(1, range(group.size))
    cache = torch.randn(1, 5, step + 1, 4, generator=generator).to(group.default_device)

    def attend(keys: torch.Tensor) -> torch.Tensor:
        keys = torch.cat([keys, keys[:, :, -1:] * 2], 2)
        return (keys[:, :, -1:] @ keys.mT).softmax(-1) @ keys

    torch.testing.assert_close(attend(sharded.shard_tensor(cache, spec, src_rank=None)).full_tensor(), attend(cache))
    tokens = cache[:, 0]
    normed, _ = sharded.add_rms_norm(sharded.ShardedTensor.from_partial(tokens), tokens, None, 1e-5, gather=True)
    torch.testing.assert_close(normed, F.rms_norm(tokens * (group.size + 1), (4,), eps=1e-5))


def usage() -> tuple[int, int]:
    """Resident bytes, without what the allocator merely keeps for later, and open files."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE"), len(os.listdir("/proc/self/fd"))


def run_steps(body: Callable[[Group, int, int], None], steps: int, seed: int) -> list[tuple[int, int]]:
    """This rank's usage after the warm-up, and at the end."""
    group, delays, samples = group_of(None), random.Random(dist.get_rank()), []
    for step in range(steps):
        if step == int(steps * WARM_UP):
            samples.append(usage())
        if delays.random() < 0.01:
            time.sleep(delays.random() * 0.006)  # peers yield for the shorter of these, and sleep for the longer
        body(group, step, seed)
    return [*samples, usage()]


def soak(pool: sharded.Pool, collectives: int, lengths: int, seed: int = 0) -> bool:
    """Returns whether usage stayed flat. A wrong result raises."""
    flat = True
    for name, body, steps in ("collectives", collective, collectives), ("sequence lengths", sequence, lengths):
        if steps > 0:
            samples = pool.run(partial(run_steps, body, steps, seed))
            print(f"{steps:,} {name}: all right. From half-way to the end:")
            for rank, ((memory, files), (last_memory, last_files)) in enumerate(samples):
                resident = f"{memory / 2**20:.1f} to {last_memory / 2**20:.1f} MiB"
                print(f"  rank {rank}: {resident}, {files} to {last_files} open files")
                flat &= last_memory - memory <= ALLOWED_GROWTH and last_files <= files
    return flat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("ranks", 4), ("collectives", 100_000), ("lengths", 2_000), ("seed", 0):
        parser.add_argument(f"--{name}", type=int, default=default, help="(%(default)s)")
    args = parser.parse_args()
    with sharded.Pool(args.ranks, device="cpu") as pool:
        if not soak(pool, args.collectives, args.lengths, args.seed):
            sys.exit("memory or file descriptors grew")


if __name__ == "__main__":
    main()
