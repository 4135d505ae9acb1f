"""Captures a program as a CUDA graph, along with its NCCL collectives."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from sharded import compat, features
from sharded.comm import Group, graphs, tracing
from sharded.comm.intent import Intent
from sharded.features import Feature
from sharded.replay.calls import CannotReplay
from sharded.replay.program import Program

_REPLAYING = Intent("generate", "a replayed step")
_failed: list[Any] = []  # the allocator of torch 2.11 keeps pointers to these graphs


def check_capturable(program: Program, group: Group) -> None:
    """It may run the program's rehearsal."""
    if [each.type for each in program.devices] != ["cuda"]:
        raise CannotReplay("its work is not all on one GPU")
    features.require(Feature.CAPTURING)
    (device,) = program.devices
    if group.size > 1 and group.connection.c10d.name(device) != "nccl":
        raise CannotReplay("the group has no NCCL")
    if _waits_for_the_gpu(program.rehearse, device):
        raise CannotReplay("one of its kernels waits for the GPU")


class Graph:
    """All ranks must replay their graphs, or none. Making one runs nothing."""

    def __init__(self, program: Program, group: Group) -> None:
        self._connection = connection = group.connection
        count = connection.count
        try:
            with tracing.paused(), tracing.trace() as traced:
                self._graph = _capture(program.run, *program.devices)
        finally:
            connection.count = count
        self._events = traced.events
        graphs.release_with(group, self._graph)

    def run(self) -> None:
        self._connection.run(None, lambda _: self._graph.replay(), _REPLAYING)
        for trace in tracing.active.get():
            trace.events += self._events


@cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def _waits_for_the_gpu(run: Callable[[], None], device: torch.device) -> bool:
    """Some kernels do inside, as a grouped product may. That would spoil a capture, which torch hardly recovers from.

    It runs on the stream of the capture, so that what libraries set up for a stream lies outside the graph's memory.
    """
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.synchronize(device)
    with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(_stream_of(device)):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize(device)
    return any("called a synchronizing" in str(each.message) for each in caught)


def _capture(run: Callable[[], Any], device: torch.device, *, is_repair: bool = False) -> Any:
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    try:
        # `torch.cuda.graph` stays on its stream if the capture fails. Other threads, as NCCL's, may go on using CUDA.
        with (
            torch.cuda.device(device),
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.inference_mode(False),
            torch.cuda.graph(graph, pool, _stream_of(device), capture_error_mode="thread_local"),
        ):
            run()
    except RuntimeError:
        _failed.append(graph)
        with suppress(RuntimeError):  # newer releases have done it
            compat.stop_allocating_to_pool(device, pool)
        if not is_repair:  # until a capture ends well, the GPU's generator refuses to draw
            _capture(lambda: torch.zeros(1, device=device), device, is_repair=True)
        raise
    return graph
