"""Causal attention on a sequence that is split by token, beside gathering it and beside one process."""

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

import sharded
from tools.benchmarks.growth import peak_bytes
from tools.benchmarks.models import ONE_PROCESS, race
from tools.benchmarks.ops import draw
from tools.benchmarks.timing import OURS, Row, now, whole

GATHERING = "gathering"  # every rank gets all tokens, and does all the work
TOKENS, WIDTH = 4096, 64
HEADS = {"8 heads": (8, 8), "9 heads on 3 KV heads": (9, 3)}


@cache
def _operands(heads: tuple[int, int], tokens: int, is_split: bool) -> list[Tensor]:
    query, key, value = draw(1, tokens, heads[0], WIDTH), *draw(2, 1, tokens, heads[1], WIDTH)
    if is_split:
        spec = sharded.ChunkShardingSpec(1, range(torch.distributed.get_world_size()))
        query, key, value = (sharded.shard_tensor(each, spec, None) for each in (query, key, value))
    return [each.transpose(1, 2) for each in (query, key, value)]


def _attend(heads: tuple[int, int], tokens: int, contender: str) -> Tensor:
    operands = _operands(heads, tokens, contender != ONE_PROCESS)
    operands = whole(operands) if contender == GATHERING else operands
    return F.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True)


def _timed(heads: tuple[int, int], contender: str) -> tuple[Tensor, float]:
    _operands(heads, TOKENS, contender != ONE_PROCESS)
    if contender != ONE_PROCESS:
        torch.distributed.barrier()
    start = now()
    result = _attend(heads, TOKENS, contender)
    seconds = now() - start
    return whole(result)[:, :, ::64].cpu(), seconds


def attention(pool: sharded.Pool, rounds: int) -> list[Row]:
    contenders = [OURS, GATHERING, ONE_PROCESS]
    return [
        Row(f"causal attention, {name}", race(pool, partial(_timed, heads), contenders, rounds))
        for name, heads in HEADS.items()
    ]


def _peak_bytes(contender: str) -> list[int]:
    """At the benchmark's length and at ten times that, with this rank's operands."""
    peaks = []
    for tokens in TOKENS, 10 * TOKENS:
        operands = _operands((4, 4), tokens, contender == OURS)
        held = sum((each.local_tensor() if contender == OURS else each).nbytes for each in operands)
        peaks.append(held + peak_bytes(partial(_attend, (4, 4), tokens, contender)))
    return peaks


def report_memory() -> None:
    print(f"\npeak MiB a rank in causal attention with 4 heads, on {TOKENS} and {10 * TOKENS} tokens")
    for ranks in 1, 2, 4, 8:
        of_ranks = sharded.spawn(_peak_bytes, ranks, OURS if ranks > 1 else ONE_PROCESS, device="cpu")
        print(f"  {ranks} ranks:", *(f"{max(peaks) / 2**20:.1f}" for peaks in zip(*of_ranks, strict=True)))
