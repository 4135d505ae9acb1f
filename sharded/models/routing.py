"""Keeps ranks that could round a router's scores differently from routing differently."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sharded.comm import Group
from sharded.kernels import native
from sharded.nn import traced
from sharded.tensor.autograd import converted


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


def may_round_differently(like: Tensor, ranks_round_alike: bool) -> bool:
    """On a GPU, each rank's compiler picks its kernels by timing them."""
    return not ranks_round_alike or (like.is_cuda and torch.compiler.is_compiling())


def first_ranks_routing(tensor: Tensor, group: Group) -> Tensor:
    if torch.compiler.is_compiling():
        return traced.first_ranks(tensor, group, "experts")
    return converted(
        tensor,
        lambda: group.broadcast(tensor.detach(), 0, "experts"),
        lambda gradient: gradient,
        takes_any_gradient=False,
    )


def follow_first_rank(router: nn.Module, group: Group) -> None:
    """For a router whose experts aren't called with their routing, and so can't take rank 0's themselves."""
    router.register_forward_hook(partial(_after_router, group, ranks_round_alike(router, group)))


def _after_router(group: Group, round_alike: bool, router: nn.Module, args: Any, result: Any) -> Any:
    if may_round_differently(next(router.parameters()), round_alike):
        return _first_ranks_result(group, result)
    return result


def _first_ranks_result(group: Group, result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(_first_ranks_result(group, each) for each in result)
    if type(result) is Tensor:
        return first_ranks_routing(result, group)
    return group.all_gather_json(result)[0] if isinstance(result, list) else result  # each expert's count of tokens
