"""Single ops beside DTensor's, and the local norm kernel beside torch.compile. These run on every rank."""

import itertools
import math
import statistics
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

import sharded
from tools.benchmarks.timing import OURS, RANKS, Contenders, Row, check, device, now, take_turns, turn

HIDDEN, EPS = 4096, 1e-5
TINY_OPS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "a + a": lambda a, weight: a + a,
    "torch.mul": lambda a, weight: torch.mul(a, a),
    "view": lambda a, weight: a.view(-1, 64),
    "transpose": lambda a, weight: a.transpose(1, 2),
    "F.softmax": lambda a, weight: F.softmax(a, dim=-1),
    "F.layer_norm": lambda a, weight: F.layer_norm(a, (8,), weight, weight),
    "torch.bmm": lambda a, weight: torch.bmm(a, a),
}


@cache
def device_mesh() -> Any:
    return init_device_mesh(device().type, (RANKS,))


def draw(*shape: int) -> Tensor:
    """The same on every rank."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device())


def ours(tensor: Tensor, dim: int) -> Tensor:
    return sharded.shard_tensor(tensor, sharded.ChunkShardingSpec(dim, range(RANKS)), None)


def theirs(tensor: Tensor, dim: int | None = None) -> Tensor:
    return distribute_tensor(tensor, device_mesh(), [Replicate() if dim is None else Shard(dim)], src_data_rank=None)


def quickest_bursts(contenders: Contenders, bursts: int = 12, calls: int = 128) -> dict[str, float]:
    """Seconds a call in each contender's quickest burst, averaged over the ranks.

    An overhead is a small difference of two times, which one interruption would swamp. So the contenders alternate in
    bursts of about a millisecond, and each is judged by the burst that was disturbed least.
    """
    quickest = [math.inf] * len(contenders)
    dist.barrier()
    for _ in range(bursts):
        for index, contender in enumerate(contenders.values()):
            start = now()
            for _ in range(calls):
                contender()
            quickest[index] = min(quickest[index], (now() - start) / calls)
    total = torch.tensor(quickest, dtype=torch.float64, device=device())
    dist.all_reduce(total)
    return dict(zip(contenders, (total / RANKS).tolist(), strict=True))


def dispatch(rounds: int) -> list[Row]:
    """The time above that of the plain op on a shard, in the same round."""
    a, weight, rows = draw(4, 8, 8), draw(8), []
    for name, op in TINY_OPS.items():
        contenders = {OURS: partial(op, ours(a, 0), weight), "DTensor": partial(op, theirs(a, 0), theirs(weight))}
        check(contenders, op(a, weight))
        plain = partial(op, a.chunk(RANKS)[0].clone(), weight)
        times = [quickest_bursts(contenders | {"plain": plain}) for _ in range(rounds)]
        rows.append(
            Row(f"overhead of {name}", {who: [each[who] - each["plain"] for each in times] for who in contenders})
        )
    by_round = {who: zip(*(row.samples[who] for row in rows), strict=True) for who in rows[0].samples}
    means = {who: [statistics.geometric_mean(times) for times in each] for who, each in by_round.items()}
    return [*rows, Row("overhead, geometric mean", means)]


_new_lengths = itertools.count(3)


def new_shapes(rounds: int, calls: int = 30) -> list[Row]:
    samples: dict[str, list[float]] = {OURS: [], "DTensor": []}
    for _ in range(rounds):
        values = [draw(4, next(_new_lengths), 8) for _ in range(calls + 1)]
        for name, split in (OURS, ours), ("DTensor", theirs):
            tensors = iter([split(each, 0) for each in values])
            add = partial(lambda tensors: (a := next(tensors)) + a, tensors)
            check({name: add}, 2 * values[0])
            samples[name].append(turn(add, calls))
    return [Row("add on a new shape", samples)]


def norm_path_contenders(tokens: int) -> tuple[Contenders, Tensor]:
    """Pending sum → add → RMSNorm → gather. The residual is split by token, as between a model's layers."""
    terms, residual, weight = draw(RANKS, tokens, HIDDEN), draw(tokens, HIDDEN), draw(HIDDEN)
    term, mesh = terms[dist.get_rank()], device_mesh()
    our_residual, their_residual, their_weight = ours(residual, 0), theirs(residual, 0), theirs(weight)

    def fused() -> Tensor:
        return sharded.add_rms_norm(sharded.ShardedTensor.from_partial(term), our_residual, weight, EPS, gather=True)[0]

    def dtensor() -> Tensor:
        reduced = DTensor.from_local(term, mesh, [Partial()], run_check=False).redistribute(mesh, [Shard(0)])
        return F.rms_norm(reduced + their_residual, (HIDDEN,), their_weight, EPS).full_tensor()

    return {OURS: fused, "DTensor": dtensor}, F.rms_norm(terms.sum(0) + residual, (HIDDEN,), weight, EPS)


def split_dim_contenders(name: str, rows: int, columns: int = 32768) -> tuple[Contenders, Tensor]:
    def op(x: Tensor, weight: Tensor) -> Tensor:
        return x.softmax(-1) if name == "softmax" else F.layer_norm(x, (columns,), weight, weight)

    x, weight = draw(rows, columns), draw(columns)
    return {OURS: partial(op, ours(x, 1), weight), "DTensor": partial(op, theirs(x, 1), theirs(weight))}, op(x, weight)


def _race(work: str, contenders: Contenders, expected: Tensor, rounds: int) -> Row:
    check(contenders, expected)
    return Row(work, take_turns(contenders, rounds))


def norm_path(rounds: int) -> list[Row]:
    return [_race(f"norm path, {n} x {HIDDEN}", *norm_path_contenders(n), rounds) for n in (2, 64, 512, 2048)]


def split_dim(rounds: int) -> list[Row]:
    names = "softmax", "layer_norm"
    return [_race(f"{name} over the split dim, 64 x 32768", *split_dim_contenders(name, 64), rounds) for name in names]


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return F.rms_norm(total := x + residual, (HIDDEN,), weight, EPS), total


def _add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return F.layer_norm(total := x + residual, (HIDDEN,), weight, bias, EPS), total


def local_norm_contenders(name: str, dtype: torch.dtype, tokens: int) -> tuple[Contenders, list[Tensor]]:
    x, residual, weight, bias = (each.to(dtype, copy=True) for each in (*draw(2, tokens, HIDDEN), *draw(2, HIDDEN)))
    fused, unfused, inputs = sharded.add_layer_norm, _add_layer_norm, (x, residual, weight, bias)
    if name == "RMSNorm":
        fused, unfused, inputs = sharded.add_rms_norm, _add_rms_norm, inputs[:3]
    contenders = {
        OURS: partial(fused, *inputs, EPS),
        "torch.compile": partial(torch.compile(unfused, dynamic=False), *inputs),
        "two clones": lambda: (x.clone(), residual.clone()),
    }
    return contenders, list(unfused(*inputs))


def local_norms(rounds: int) -> list[Row]:
    rows = []
    for name, dtype in itertools.product(("RMSNorm", "LayerNorm"), ("float32", "bfloat16")):
        contenders, expected = local_norm_contenders(name, getattr(torch, dtype), 512)
        check({OURS: contenders[OURS]}, expected)
        # torch.compile doesn't round the sum to bf16 before it normalises.
        slack = {"rtol": 0.02, "atol": 0.05} if dtype == "bfloat16" else {}
        check({"torch.compile": contenders["torch.compile"]}, expected, **slack)
        rows.append(Row(f"local add + {name}, 512 x {HIDDEN}, {dtype}", take_turns(contenders, rounds)))
    return rows
