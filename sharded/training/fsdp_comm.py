"""FSDP's collectives on the CPU. They go through shared memory where the data axis has that, and else through torch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sharded import compat
from sharded.comm import Group, group_of
from sharded.layout import Span, chunk_sizes
from sharded.layout.spans import end_to_end

_OP = "fully_shard"


class _Collective:
    """A result's memory replaces that of FSDP's output, which spares a copy."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class AllGather(_Collective):
    def __call__(self, output_tensor: Any, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        if async_op or not (ours := _with_shared_memory(group)):
            return compat.all_gather_single(output_tensor, input_tensor, group=group, async_op=async_op)
        output_tensor.set_(ours.all_gather(input_tensor, 0, _slots(output_tensor, ours), _OP))
        return None


class ReduceScatter(_Collective):
    def __call__(self, output_tensor: Any, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False) -> Any:
        is_mean = op == dist.ReduceOp.AVG
        if async_op or not (is_mean or op == dist.ReduceOp.SUM) or not (ours := _with_shared_memory(group)):
            return compat.reduce_scatter_single(output_tensor, input_tensor, op=op, group=group, async_op=async_op)
        total = ours.reduce(input_tensor, _OP, 0, _slots(input_tensor, ours))
        output_tensor.set_(total.div_(ours.size) if is_mean else total)
        return None


def _with_shared_memory(process_group: dist.ProcessGroup) -> Group | None:
    group = group_of(process_group)
    return group if group.transport_name(torch.device("cpu")) == "shm" else None


def _slots(whole: Tensor, group: Group) -> tuple[Span, ...]:
    return tuple(end_to_end(chunk_sizes(len(whole), group.size)))
