"""Saves and loads ShardedTensors through torch.distributed.checkpoint, and refuses the saves that would lose a part.

Each rank offers the boxes that it holds. Torch keeps one of each box that several ranks offer, and on loading reads
whatever overlaps. Its modules are slow to import, so that waits until it calls.
"""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatch
from itertools import pairwise
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sharded import compat, features
from sharded.comm import Group
from sharded.errors import ShardingError
from sharded.features import Feature
from sharded.nn.load_notes import compare_before_saving
from sharded.nn.state_owners import owners_of
from sharded.nn.weights import group_of_model
from sharded.ops.saving_shards import split_tensors_in
from sharded.specs.spec import ChunkShardingSpec
from sharded.tensor.sharded_tensor import ShardedTensor, joined_copy
from sharded.tensor.state import before_write, form_of, has_segments, local_of

_OP = "dcp.save"
_RANKS_FILES = "shard-*-model-*-of-*.safetensors"  # as HuggingFaceStorageWriter names them
_BLOCKER = "unfinished-save.safetensors"


def _boxes(tensor: ShardedTensor) -> dict[torch.Size, Tensor]:
    """This rank's shards by their offsets."""
    if tensor.ndim == 0 and (layout := form_of(tensor).layout).owner is not None and not layout.pending:
        return {torch.Size(): local_of(tensor)} if layout.holds_elements(form_of(tensor).group.rank) else {}
    with torch.no_grad():
        shards = tensor.local_shards()
    if tensor.numel() == 0:  # a tensor without any box would be left out of the checkpoint
        return {torch.Size([0] * tensor.ndim): local_of(tensor).new_empty(tensor.shape)}
    boxes = {torch.Size(shard.metadata.shard_offsets): shard.tensor for shard in shards if shard.tensor.numel()}
    return dict(_cut_alike(tensor, boxes)) if has_segments(tensor) else boxes


def _cut_alike(tensor: ShardedTensor, boxes: dict[torch.Size, Tensor]) -> Iterator[tuple[torch.Size, Tensor]]:
    """Ranks' segments may overlap in part, but torch takes only boxes that are equal or apart."""
    layout = form_of(tensor).layout
    dim = layout.segmented_dim
    assert dim is not None
    edges = sorted({edge for rank in range(layout.grid.size) for span in layout.held(rank, dim) for edge in span})
    for offsets, box in boxes.items():
        first = offsets[dim]
        for start, stop in pairwise(edge for edge in edges if first <= edge <= first + box.shape[dim]):
            yield torch.Size([*offsets[:dim], start, *offsets[dim + 1 :]]), box.narrow(dim, start - first, stop - start)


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

    features.require(Feature.CHECKPOINTS)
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
    chunks = _chunks(tensor)
    before_write(tensor, "load")
    return chunks


def _shard(tensor: ShardedTensor, index: Any) -> Tensor:
    return _boxes(tensor)[index.offset]


def _entries(state: Any, name: str = "") -> list[tuple[str, Any]]:
    """What torch stores one by one. It opens only dicts and lists, and pickles whatever else isn't a tensor."""
    if isinstance(state, Mapping) or (isinstance(state, list) and split_tensors_in(state)):
        items = state.items() if isinstance(state, Mapping) else enumerate(state)
        return [entry for key, value in items for entry in _entries(value, f"{name}.{key}")]
    return [(name.removeprefix("."), state)]


def _compare_loads(entries: list[tuple[str, Any]], ranks: set[int], op: str) -> None:
    """Of the modules that the entries come from, if all their ranks are among those that make this call."""
    for module in owners_of(value for _, value in sorted(entries, key=itemgetter(0)) if isinstance(value, Tensor)):
        if (group := group_of_model(module)) and ranks.issuperset(group.global_ranks):
            compare_before_saving(module, op)


def save_whole(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Every writer's save comes through here. All refusals come before any file has changed."""
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    options = call.arguments
    if not dist.is_initialized():
        return original(*args, **kwargs)
    writer, entries = options["storage_writer"], _entries(options["state_dict"])
    is_alone = options["no_dist"] or not options["use_collectives"]
    ranks = {dist.get_rank()}
    if not is_alone and dist.get_rank(options["process_group"]) >= 0:
        ranks = set(dist.get_process_group_ranks(options["process_group"]))
    for name, value in entries:
        _check_entry(name, value, ranks)
    _compare_loads(entries, ranks, _OP)
    groups = {form_of(value).group for _, value in entries if isinstance(value, ShardedTensor)}
    if not groups:
        return original(*args, **kwargs)
    if len(ranks) > 1 and not getattr(writer, "save_distributed", True):
        raise ShardingError(
            f"{_OP}: with this HuggingFaceStorageWriter, all ranks would write their shards to one file; "
            "give it save_distributed=True, or use model.save_pretrained(folder)"
        )
    _meet([group for group in groups if ranks.issuperset(group.global_ranks)])
    if getattr(getattr(writer, "serialization_format", None), "name", "") == "SAFETENSORS":
        # Such a file silently keeps only the last of several boxes of one tensor.
        options["state_dict"] = _without_segments(options["state_dict"])
    with ExitStack() as stack:
        if hasattr(writer, "fs") and options["use_collectives"]:  # torch's own writers, and those built on them
            stack.enter_context(_unloadable_until_finished(writer))
        return original(*call.args, **call.kwargs)


def load_from_one_save(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Each host may have a copy of a checkpoint, so ranks compare the number that torch gives each save."""
    options = inspect.signature(original).bind(*args, **kwargs).arguments
    groups = {form_of(each).group for _, each in _entries(options["state_dict"]) if isinstance(each, ShardedTensor)}
    if groups:
        with suppress(OSError):  # torch reports that, on all ranks
            save = getattr(options["storage_reader"].read_metadata().storage_meta, "save_id", None)
            for group in groups:
                group.ledger.note("dcp.load", {"the checkpoint": str(save)})
    return original(*args, **kwargs)


def _check_entry(name: str, value: Any, ranks: set[int]) -> None:
    if not isinstance(value, Tensor):
        if split_tensors_in(value):
            raise ShardingError(
                f"{_OP}: {name} is a {type(value).__name__} that holds a ShardedTensor, of which torch would store "
                "one rank's part; put the tensor in a dict or a list, or pass its owner's state_dict()"
            )
    elif isinstance(value, ShardedTensor) and not (form := form_of(value)).layout.is_whole:
        savers = [rank for rank, each in enumerate(form.group.global_ranks) if each in ranks]
        if not all(_is_held(value, savers, rank) for rank in range(form.group.size) if rank not in savers):
            raise ShardingError(
                f"{_OP}: {name} is split over the ranks {form.group.global_ranks}, but this save has only the parts of "
                f"{sorted(ranks)}; save on all of them with one process_group, and without no_dist=True or "
                "use_collectives=False"
            )


def _is_held(tensor: ShardedTensor, savers: list[int], rank: int) -> bool:
    """Whether one of the savers is a replica of `rank`, as on a mesh. Empty shards count, so that all ranks agree."""
    layout = form_of(tensor).layout
    axes = tuple(axis for split in (*layout.splits, layout.owner) if split for axis in split.axes)
    return layout.grid.position(rank, axes) in {layout.grid.position(saver, axes) for saver in savers}


def _meet(groups: list[Group]) -> None:
    """If only some ranks save, this raises where torch's own collectives would wait or take another's message."""
    for group in sorted(groups, key=lambda group: group.global_ranks):
        group.settle(_OP, waits=True)


def _without_segments(state: Any) -> Any:
    if isinstance(state, Mapping):
        return {key: _without_segments(state[key]) for key in sorted(state, key=str)}
    if isinstance(state, list):
        return list(map(_without_segments, state))
    return _tiled(state) if has_segments(state) else state


@contextmanager
def _unloadable_until_finished(writer: Any) -> Iterator[None]:
    """Torch overwrites an older checkpoint file by file. A save that stopped, or had fewer ranks, would load as a mix.

    The coordinator alone calls these two methods: one just before any rank writes, and one after all have.
    """
    prepare, finish, files = writer.prepare_global_plan, writer.finish, writer.fs
    blocker = files.concat_path(writer.path, _BLOCKER)
    is_without_index = getattr(writer, "save_distributed", False)  # its reader takes all the files that it finds

    def prepare_and_block(plans: Any) -> Any:
        plans = prepare(plans)
        if is_without_index:
            older = [file for file in files.ls(writer.path) if file.endswith(".safetensors") and file != str(blocker)]
            if foreign := [file for file in older if not fnmatch(os.path.basename(file), _RANKS_FILES)]:
                raise ShardingError(f"{_OP}: loading would mix {foreign[0]} into this checkpoint; use another folder")
            with files.create_stream(blocker, "wb") as stream:
                stream.write(b"A save into this folder has not finished.\n")
            for file in older:
                files.rm_file(file)
        elif files.exists(index := files.concat_path(writer.path, ".metadata")):
            files.rm_file(index)
        return plans

    def unblock_and_finish(*args: Any, **kwargs: Any) -> Any:
        if is_without_index:
            files.rm_file(blocker)
        return finish(*args, **kwargs)

    writer.prepare_global_plan, writer.finish = prepare_and_block, unblock_and_finish
    try:
        yield
    finally:
        del writer.prepare_global_plan, writer.finish


def refuse_async_save(original: Callable[..., Any], /, state_dict: Any, **options: Any) -> Any:
    from torch.distributed.checkpoint.stateful import Stateful

    state = {key: each.state_dict() if isinstance(each, Stateful) else each for key, each in state_dict.items()}
    if split_tensors_in(state):
        raise ShardingError("dcp.async_save can't copy a ShardedTensor to save it later; call dcp.save on every rank")
    return original(state, **options)


def gather_state_dict(original: Callable[..., Any], state: dict[str, Any], **options: Any) -> Any:
    """Serves `StateDictOptions(full_state_dict=True)`. Torch alone would hand rank 0 its shards as the whole model."""
    receivers = options.get("ranks_only")

    def gather(tensor: ShardedTensor) -> Tensor | None:
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") if tensor.is_meta else tensor.full_tensor()
        if receivers and dist.get_rank() not in receivers:
            return None
        return whole.cpu() if options.get("cpu_offload") else whole  # at once, so that a GPU holds one at a time

    ranks = set(range(dist.get_world_size())) if dist.is_initialized() else set()
    _compare_loads(_entries(state), ranks, "full_state_dict=True")
    return original(compat.tree_map_only(ShardedTensor, gather, state), **options)


METHODS = {
    "__create_write_items__": _write_items,
    "__create_chunk_list__": _chunks_to_load,
    "__get_tensor_shard__": _shard,
}
