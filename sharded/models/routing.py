"""Keeps ranks that could round a router's scores differently from routing differently."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sharded.comm import Group
from sharded.kernels import native


def ranks_round_alike(module: nn.Module, group: Group) -> bool:
    """Every rank must call this."""
    arithmetic = group.all_gather_json(_arithmetic(module))
    return all(each == arithmetic[0] for each in arithmetic)


def _arithmetic(module: nn.Module) -> list[Any]:
    """What decides the last bits of a router's scores on this rank."""
    device = next(module.parameters()).device
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    cpu = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    return [torch.__version__, gpu, *cpu, native.cpu is not None]


def follow_first_rank(router: nn.Module, group: Group) -> None:
    """For a router whose experts aren't called with their routing, and so can't take rank 0's themselves."""
    if not ranks_round_alike(router, group):
        router.register_forward_hook(partial(_first_ranks_result, group))


def _first_ranks_result(group: Group, router: nn.Module, args: Any, result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(_first_ranks_result(group, router, args, each) for each in result)
    if type(result) is Tensor:
        return group.broadcast(result.detach(), 0, "experts")
    return group.all_gather_json(result)[0] if isinstance(result, list) else result  # each expert's count of tokens
