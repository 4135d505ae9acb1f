"""Starts a command's ranks, or joins those of torchrun, and says where they run."""

import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sharded.cli.info import cpu_kernels, cuda_kernels
from sharded.comm import group_of
from sharded.launch import Pool
from sharded.launch.joining import is_launched, join_launchers_group

Result = TypeVar("Result")

_TRANSPORTS = {"shm": "shared memory", "gloo": "Gloo", "nccl": "NCCL"}
_ONE_GPU = "there is one GPU, so nothing is split; --ranks 2 splits the model on the CPU"


def count_of_ranks(count: int) -> str:
    return "1 rank" if count == 1 else f"{count} ranks"


def run_on_ranks(main: Callable[[Any], Result], args: Any, ranks: int | None, device: str | None) -> Result:
    """Runs `main(args)` on every rank. Once their group has ended, it returns rank 0's result.

    Under a launcher, it returns this rank's own.
    """
    if is_launched():
        return _run_as_launched(main, args, device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "sharded: the ranks use the CPU")  # the report says so
        pool, note = _start(ranks, device)
    with pool:
        return pool.run(_report_and_run, note, main, args)[0]


def _start(ranks: int | None, device: str | None) -> tuple[Pool, str]:
    """Returns a pool and a note on its device. It has two ranks by default, but one if there is one usable GPU."""
    if ranks is not None or device == "cpu" or torch.cuda.device_count() != 1:
        pool = Pool(2 if ranks is None else ranks, device=device)
        return pool, _cpu_note(pool._why_on_cpu)
    pool = Pool(1, device=device)
    if not pool._why_on_cpu:
        return pool, _ONE_GPU
    pool.close()
    return Pool(2, device="cpu"), _cpu_note(pool._why_on_cpu)


def _run_as_launched(main: Callable[[Any], Result], args: Any, device: str | None) -> Result:
    why_on_cpu = join_launchers_group(device)
    try:
        return _report_and_run(_cpu_note(why_on_cpu), main, args)
    finally:
        dist.destroy_process_group()


def _cpu_note(why_on_cpu: str) -> str:
    return f"no GPU is used, because {why_on_cpu}" if why_on_cpu else ""


def _report_and_run(note: str, main: Callable[[Any], Result], args: Any) -> Result:
    group = group_of(None)
    device = group.default_device
    transport = _TRANSPORTS[group.transport_name(device)]
    if group.rank == 0:
        where = f"{device.type}, {count_of_ranks(group.size)}"
        if note:
            where += f"; {note}"
        kernels = cuda_kernels(device) if device.type == "cuda" else cpu_kernels()
        lines = [f"device: {where}", f"transport: {transport}", f"kernels: {kernels}"]
        print(*lines, sep="\n", file=sys.stderr, flush=True)
    return main(args)
