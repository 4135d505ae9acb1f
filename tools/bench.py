"""Times this library beside its peers, on 2 ranks. Run it while the machine is otherwise idle.

Contenders take turns in one run, after their results are checked to agree. With 2 GPUs it runs on CUDA and NCCL.
"""

import argparse
import os
import platform
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import sharded
from sharded.launch import available_cores
from tools.benchmarks import (
    attention,
    checks,
    compiled,
    decoding,
    growth,
    host_time,
    models,
    ops,
    planning,
    plot,
    precision,
    trainer,
    training,
)
from tools.benchmarks.timing import RANKS, Row, device

ON_RANKS = {
    "dispatch": ops.dispatch,
    "shapes": ops.new_shapes,
    "norm": ops.norm_path,
    "local": ops.local_norms,
    "split": ops.split_dim,
    "graph": planning.graph_pass,
    "checks": checks.cost_of_checks,
    "compiled": compiled.chain,
}
WITH_POOL = {"model": models.language_model, "experts": models.model_with_experts}
WITH_POOL |= {"training": training.training, "trainer": trainer.cost_of_trainer, "attention": attention.attention}
WITH_POOL |= {"compiled-training": training.compiled_training}
PARTS = [*ON_RANKS, *WITH_POOL, "decode", "precision", "fsdp", "host", "growth", "attention-memory", "planner"]
TRANSPORTS = {"auto": "default transport", "torch": "SHARDED_TRANSPORT=torch"}


def without_autograd(part: Callable[[int], Any], rounds: int) -> Any:
    with torch.no_grad():
        return part(rounds)


def duration(*seconds: float) -> list[str]:
    """In the unit that suits the first."""
    scale, unit = (1e6, "us") if seconds[0] < 1e-3 else (1e3, "ms") if seconds[0] < 10 else (1, "s")
    return [*(f"{float(f'{each * scale:.3g}'):g}" for each in seconds), unit]


def report(rows: Iterable[Row]) -> list[Row]:
    reported = []
    for row in rows:
        reported.append(row)
        cells, ratios = [], row.ratios()
        for name, samples in row.samples.items():
            median, low, high, unit = duration(row.median(name), min(samples), max(samples))
            cell = f"{name} {median} {unit} ({low} to {high})"
            if name in (models.READING, decoding.PLAIN):
                cell += f": ours takes {1 / ratios[name]:.2f} times that"
            elif name in ratios:
                cell += f" {ratios[name]:.2f}x"
            cells.append(cell)
        print(f"{row.work:50}" + "".join(f"{cell:42}  " for cell in cells).rstrip(), flush=True)
    return reported


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--transport", nargs="+", choices=list(TRANSPORTS), default=list(TRANSPORTS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--plot", metavar="FILE", help="needs matplotlib")
    args = parser.parse_args()
    print(
        f"torch {torch.__version__}, {platform.machine()}, {available_cores()} cores, {device().type}. Median (range) "
        f"of {args.rounds} rounds; a ratio is the peer's time over ours."
    )
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that measures memory would log each start
    cache = tempfile.TemporaryDirectory()  # so that compile times are those of a first run
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache.name
    results: dict[str, list[Row]] = {}
    points: dict[str, list[growth.Point]] = {}
    if "decode" in args.only:
        os.environ["SHARDED_TRANSPORT"] = args.transport[0]
        print(f"\ndecoding, with SmolLM2-135M unless noted; {TRANSPORTS[args.transport[0]]}")
        results[TRANSPORTS[args.transport[0]]] = report(decoding.decoding(args.rounds))
    if "precision" in args.only:
        os.environ["SHARDED_TRANSPORT"] = args.transport[0]
        print(f"\nSmolLM2-135M in half precision and packed; {TRANSPORTS[args.transport[0]]}")
        report(precision.precision(args.rounds))
    uses_pool = not {*ON_RANKS, *WITH_POOL, "growth"}.isdisjoint(args.only)
    for transport in args.transport if uses_pool else []:
        os.environ["SHARDED_TRANSPORT"] = transport
        rows = results.setdefault(TRANSPORTS[transport], [])
        with sharded.Pool(RANKS, device=device().type) as pool:
            threads = f"{pool.run(torch.get_num_threads)} on the ranks, {torch.get_num_threads()} in one process"
            print(f"\n{TRANSPORTS[transport]}; threads: {threads}")
            for name, part in ON_RANKS.items():
                if name in args.only:
                    rows += report(pool.run(without_autograd, part, args.rounds)[0])
            for name, race in WITH_POOL.items():
                if name in args.only:
                    rows += report(race(pool, args.rounds))
            if "growth" in args.only and not points:
                points = pool.run(without_autograd, growth.growth, min(args.rounds, 5))[0]
    for transport in args.transport if "fsdp" in args.only else []:  # it starts 4 ranks
        os.environ["SHARDED_TRANSPORT"] = transport
        print(f"\n{TRANSPORTS[transport]}")
        report(training.training_with_fsdp(args.rounds))
    for work, series in points.items():
        print(f"\n{work}")
        for point in series:
            ours, clone = (" ".join(duration(each)) for each in (point.seconds, point.clone_seconds))
            peak = f"{point.peak_bytes / 2**20:6.1f} MiB at the peak"
            print(f"  {point.rows:6} rows {ours:>10}, {peak}; a clone of that, {clone}")
    if "attention-memory" in args.only and device().type == "cpu":  # it starts up to 8 ranks
        attention.report_memory()
    if "host" in args.only:
        print(f"\nthe host's time on the NCCL path, as one of {host_time.RANKS} ranks")
        report(host_time.host_time(args.rounds))
    if "planner" in args.only:
        print()
        report(planning.reshard_planner())
    if args.plot:
        plot.plot(args.plot, results, points)


if __name__ == "__main__":
    main()
