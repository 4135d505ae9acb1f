"""Keeps ranks that could round a router's scores differently from routing differently."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sharded.comm import Group
from sharded.kernels import native
from sharded.nn.local import Boundary, boundary_of


class Rounding:
    """Knows whether the ranks round a router's scores alike. Every rank must make one, and ask at the same calls."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._differs_on_cpu = self._differs(_cpu_arithmetic())
        self._differs_on_gpu: bool | None = None  # a model may be split on the meta device or the CPU, and moved later

    def may_differ(self, like: Tensor) -> bool:
        if not _is_on_gpu(like):
            return self._differs_on_cpu
        if torch.compiler.is_compiling():  # each rank's compiler picks its kernels by timing them
            return True
        if self._differs_on_gpu is None:
            self._differs_on_gpu = self._differs([torch.cuda.get_device_name(like.device), torch.version.cuda])
        return self._differs_on_gpu

    def _differs(self, arithmetic: list[Any]) -> bool:
        reports = self._group.all_gather_json([torch.__version__, *arithmetic], "comparing the ranks' processors")
        return any(each != reports[0] for each in reports)


def _cpu_arithmetic() -> list[Any]:
    return [
        torch.backends.cpu.get_cpu_capability(),
        torch.get_num_threads(),
        native.cpu and native.cpu.instruction_set(),
    ]


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def follow_first_rank(router: nn.Module, group: Group) -> None:
    """For a router whose experts aren't called with their routing, and so can't take rank 0's themselves."""
    router.register_forward_hook(partial(_after_router, boundary_of(group, "experts"), Rounding(group)))


def _after_router(boundary: Boundary, rounding: Rounding, router: nn.Module, args: Any, result: Any) -> Any:
    if rounding.may_differ(next(router.parameters())):
        return _first_ranks_result(boundary, result)
    return result


def _first_ranks_result(boundary: Boundary, result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(_first_ranks_result(boundary, each) for each in result)
    if type(result) is Tensor:
        return boundary.first_ranks(result)
    is_count_of_tokens = isinstance(result, list)  # for each expert
    return boundary.group.all_gather_json(result)[0] if is_count_of_tokens else result
