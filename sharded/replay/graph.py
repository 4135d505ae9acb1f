"""Captures a program as a CUDA graph, along with its NCCL collectives."""

from collections.abc import Callable
from typing import Any

import torch

from sharded.comm import Group, graphs, tracing
from sharded.comm.intent import Intent
from sharded.replay.program import Program

_REPLAYING = Intent("generate", "a replayed step")


def is_capturable(program: Program, group: Group) -> bool:
    """Whether all its work is on one GPU, and none of its messages goes through the host."""
    if [each.type for each in program.devices] != ["cuda"]:
        return False
    return group.size == 1 or group.connection.c10d.name(*program.devices) == "nccl"


class Graph:
    """All ranks must replay their graphs, or none. Making one runs nothing, and doesn't communicate."""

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


def _capture(run: Callable[[], None], device: torch.device) -> Any:
    graph = torch.cuda.CUDAGraph()
    # `torch.cuda.graph` would stay on its stream if the capture failed. Other threads, as NCCL's, may go on using CUDA.
    with (
        torch.cuda.device(device),
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.inference_mode(False),
        torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
    ):
        run()
    return graph
