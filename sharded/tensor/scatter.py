"""Turns a whole tensor into a ShardedTensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from sharded.comm import Group
from sharded.comm.reshard import reshard, scatter_from
from sharded.layout import Layout
from sharded.specs.placing import check_plain, check_rank, group_for, place
from sharded.specs.spec import ShardingSpec
from sharded.tensor.autograd import is_recording, keeps_value
from sharded.tensor.form import Form
from sharded.tensor.sharded_tensor import ShardedTensor, plain, wrap


def shard_tensor(
    tensor: Tensor, sharding_spec: ShardingSpec, src_rank: int | None = 0, process_group: ProcessGroup | None = None
) -> ShardedTensor:
    """Splits a whole tensor over the ranks, and returns the ShardedTensor. `_shard_tensor` is the same function.

    Args:
        tensor: The whole tensor. Ranks other than `src_rank` supply only its shape and dtype.
        sharding_spec: How to split it.
        src_rank: The rank whose values all ranks get. With None, each rank slices its own copy, and nothing is
            communicated.
        process_group: The ranks to split it over. It defaults to all of them.

    Example:
        >>> x = sharded.shard_tensor(torch.arange(6).view(2, 3), sharded.ChunkShardingSpec(dim=0, placements=[0, 1]))
        >>> x.local_tensor().shape, x.sum(0).tolist()
        (torch.Size([1, 3]), [3, 5, 7])
    """
    if isinstance(sharding_spec, ShardingSpec):
        return sharding_spec.shard(tensor, src_rank=src_rank, process_group=process_group)
    return scatter(tensor, sharding_spec, src_rank, process_group)  # which rejects it on every rank


def scatter(
    tensor: Tensor, spec: ShardingSpec, src_rank: int | None, process_group: ProcessGroup | None, may_ask: bool = True
) -> ShardedTensor:
    """A graph may not ask the other ranks, so it leaves notes for them to compare."""
    group, op = group_for(spec, process_group), "shard_tensor"

    def check_arguments() -> tuple[tuple[Layout, torch.device], dict[str, Any]]:
        check_plain(tensor, "the tensor to shard")
        layout, device = place(group, spec, tensor.shape, tensor)
        if src_rank is None:
            return (layout, device), {}
        facts = {
            "src_rank": check_rank(group, src_rank, "src_rank"),
            "shape": layout.shape,
            "dtype": str(tensor.dtype),
            "spec": layout.spans_text(),
        }
        if tensor.is_meta and group.rank == src_rank:
            raise ValueError(f"{op}: the tensor on src_rank is on the meta device, so it has no values")
        return (layout, device), facts

    if src_rank is None or not may_ask:
        (layout, device), facts = check_arguments()
        if src_rank is not None:
            group.ledger.note(op, facts | {"requires_grad": is_recording([tensor]), "the device": device.type})
        return _shard(tensor, Form(group, layout), src_rank, device)
    layout, device = group.run_and_agree(op, check_arguments)
    kinds, recording = zip(*group.all_gather_json([device.type, is_recording([tensor])]), strict=True)
    device = _on_one_kind_of_device(group, device, kinds, src_rank, op)
    if any(recording) and not is_recording([tensor]):  # every rank takes part in the backward pass
        tensor = tensor.detach().requires_grad_()
    return _shard(tensor, Form(group, layout), src_rank, device)


@keeps_value
def _shard(tensor: Tensor, form: Form, src_rank: int | None, device: torch.device) -> ShardedTensor:
    group, layout, whole, op = form.group, form.layout, plain(tensor).detach(), "shard_tensor"
    if src_rank is None:
        return wrap(reshard(group, whole, layout.whole(), layout, op, copy=True).to(device), form)
    return wrap(scatter_from(group, whole, src_rank, layout, device, op), form)


def _on_one_kind_of_device(
    group: Group, device: torch.device, kinds: Sequence[str], source: int, op: str
) -> torch.device:
    """A rank that gave a meta tensor follows the source."""
    for rank, kind in enumerate(kinds):
        if kind not in ("meta", kinds[source]):
            sides = f"{kinds[source]} on rank {source}, {kind} on rank {rank}"
            raise ValueError(f"{op}: the kind of device differs between ranks: {sides}")
    return group.locate(torch.device(kinds[source])) if device.type == "meta" else device
