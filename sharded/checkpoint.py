"""The methods through which torch.distributed.checkpoint saves and loads a ShardedTensor.

Each rank offers the boxes that it holds. Torch keeps one of each box that several ranks offer, and on loading reads
whatever overlaps. Its modules are slow to import, so that waits until it calls.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sharded import compat
from sharded.specs.spec import ChunkShardingSpec
from sharded.tensor.sharded_tensor import ShardedTensor, joined_copy
from sharded.tensor.state import before_write, form_of, has_segments, local_of


def _boxes(tensor: ShardedTensor) -> dict[torch.Size, Tensor]:
    """This rank's shards by their offsets."""
    if tensor.ndim == 0 and (layout := form_of(tensor).layout).owner is not None and not layout.pending:
        return {torch.Size(): local_of(tensor)} if layout.holds_elements(form_of(tensor).group.rank) else {}
    with torch.no_grad():
        shards = tensor.local_shards()
    if tensor.numel() == 0:  # a tensor without any box would be left out of the checkpoint
        return {torch.Size([0] * tensor.ndim): local_of(tensor).new_empty(tensor.shape)}
    return {torch.Size(shard.metadata.shard_offsets): shard.tensor for shard in shards if shard.tensor.numel()}


def _chunks(tensor: ShardedTensor) -> list[Any]:
    from torch.distributed.checkpoint import ChunkStorageMetadata

    return [ChunkStorageMetadata(offsets, shard.shape) for offsets, shard in _boxes(tensor).items()]


def _tiled(tensor: ShardedTensor) -> ShardedTensor:
    """A copy of a tensor with segments, in which each rank has one span and none is repeated."""
    form, joined = form_of(tensor), joined_copy(tensor, "save")
    if form_of(joined).layout.is_whole:
        joined = joined.redistribute(ChunkShardingSpec(form.layout.split_dims[0], range(form.group.size)))
    joined.requires_grad_(tensor.requires_grad)
    return joined


def _write_items(tensor: ShardedTensor, name: str, _: Any) -> list[Any]:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    if has_segments(tensor):
        # Torch's safetensors writer silently keeps only the last of several boxes from one rank.
        tiled = vars(tensor)["_being_saved"] = _tiled(tensor)
        return _write_items(tiled, name, tiled)
    properties = TensorProperties(tensor.dtype, requires_grad=tensor.requires_grad)
    return [
        WriteItem(
            MetadataIndex(name, chunk.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, tensor.shape),
        )
        for chunk in _chunks(tensor)
    ]


def _chunks_to_load(tensor: ShardedTensor) -> list[Any]:
    vars(tensor).pop("_being_saved", None)
    chunks = _chunks(tensor)
    before_write(tensor, "load")
    return chunks


def _shard(tensor: ShardedTensor, index: Any) -> Tensor:
    return _boxes(vars(tensor).get("_being_saved", tensor))[index.offset]


def gather_state_dict(original: Callable[..., Any], state: dict[str, Any], **options: Any) -> Any:
    """Serves `StateDictOptions(full_state_dict=True)`. Torch alone would hand rank 0 its shards as the whole model."""
    receivers = options.get("ranks_only")

    def gather(tensor: ShardedTensor) -> Tensor | None:
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") if tensor.is_meta else tensor.full_tensor()
        if receivers and dist.get_rank() not in receivers:
            return None
        return whole.cpu() if options.get("cpu_offload") else whole  # at once, so that a GPU holds one at a time

    return original(compat.tree_map_only(ShardedTensor, gather, state), **options)


METHODS = {
    "__create_write_items__": _write_items,
    "__create_chunk_list__": _chunks_to_load,
    "__get_tensor_shard__": _shard,
}
