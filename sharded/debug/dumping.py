"""Writes this rank's piece of a tensor, with no communication and no change to the tensor."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sharded.comm import Group
from sharded.debug import files, sglang, stored
from sharded.debug.pieces import Piece
from sharded.layout import Layout
from sharded.layout.grid import Grid
from sharded.nn.packed import PackedWeight
from sharded.tensor.sharded_tensor import ShardedTensor, plain
from sharded.tensor.state import contents_of, deferred_residual_of, form_of, has_segments

Folder = str | os.PathLike[str]


def dump(folder: Folder, name: str, tensor: Tensor) -> None:
    """Writes this rank's piece of a tensor to a file, for `sharded compare`. It never communicates.

    Args:
        folder: Where all ranks write. It is made if it doesn't exist.
        name: What `sharded compare` calls the tensor, and matches it by.
        tensor: A ShardedTensor, or a plain tensor, which counts as a replica.

    Example:
        >>> import glob
        >>> sharded.debug.dump("run", "logits", sharded.ones(sharded.ChunkShardingSpec(0, [0, 1]), 4, 3))
        >>> glob.glob(f"run/*rank={dist.get_rank()}*")
        ['run/step=0___rank=...___dump_index=1___name=logits.pt']
    """
    if not isinstance(name, str) or not name:
        raise ValueError(f"dump: name must be text that is not empty, but is {name!r}")
    if not isinstance(tensor, Tensor):
        raise ValueError(f"dump: {name} is a {type(tensor).__name__}, not a tensor")
    writer_for(folder).write(name, piece_of(tensor), description_of(tensor))


def _world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def piece_of(tensor: Tensor) -> Piece:
    tensor = tensor.dequantize() if isinstance(tensor, PackedWeight) else tensor
    if not isinstance(tensor, ShardedTensor):
        return Piece.whole(_world()[0], files.dense(plain(tensor)))
    local, form, residual = contents_of(tensor)
    piece = _piece_under(form.layout, form.group, local)
    if residual:
        return piece._replace(addend=_piece_under(residual.layout, form.group, residual.rows))
    return piece


def _piece_under(layout: Layout, group: Group, local: Tensor) -> Piece:
    grid, rank = layout.grid, group.rank
    spans = None
    if not layout.owner or layout.holds_elements(rank):
        spans = [list(layout.held(rank, dim)) for dim in range(len(layout.shape))]
    term, terms = grid.position(rank, layout.pending), grid.extent(layout.pending)
    ranks = tuple(group.global_ranks)
    return Piece(ranks[rank], files.dense(local), layout.shape, spans, ranks, term, terms)


def description_of(tensor: Tensor) -> dict[str, Any]:
    """The layout in SGLang's words, where those can say it."""
    if not isinstance(tensor, ShardedTensor):
        rank, size = _world()
        return sglang.describe(Layout(Grid((size,)), (0,) * tensor.ndim), rank)
    if has_segments(tensor) or deferred_residual_of(tensor):
        return {}
    return sglang.describe(form_of(tensor).layout, form_of(tensor).group.rank)


def _own_copy(piece: Piece) -> Piece:
    """Torch would store the whole buffer behind a view."""
    value = piece.value.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return piece._replace(value=value, addend=piece.addend and _own_copy(piece.addend))


class Writer:
    """Numbers one rank's files in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.step, self.dump_index = folder, 0, 0
        self.last: Path | None = None
        self._step_begun = False

    def begin_step(self) -> None:
        if self._step_begun:
            self.step += 1
        self._step_begun = True

    def write(self, name: str, piece: Piece, description: dict[str, Any], **more: Any) -> None:
        rank, size = _world()
        piece = _own_copy(piece)
        with _lock:
            self.dump_index += 1
            tags: dict[str, Any] = {"step": self.step, "rank": rank, "dump_index": self.dump_index, "name": name}
            meta = tags | {"world_rank": rank, "world_size": size, "dims": None} | description
            path = self.folder / files.file_name(**tags)
            files.save(path, piece.value, meta | {stored.KEY: stored.piece_state(piece) | more})
            self.last = path


_writers: dict[tuple[Path, tuple[int, int]], Writer] = {}
_lock = threading.Lock()


def writer_for(folder: Folder) -> Writer:
    """Goes on where this process left off, starts afresh in an emptied folder, and refuses another run's."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ValueError(f"folder must be a path, but is {folder!r}")
    path, world = Path(folder).expanduser().resolve(), _world()
    with _lock:
        writer = _writers.get((path, world))
        if writer and writer.last and writer.last.exists():
            return writer
        path.mkdir(parents=True, exist_ok=True)
        others = sorted(path.glob("step=*___rank=*___dump_index=*.pt"))
        own = [other for other in others if f"___rank={world[0]}___" in other.name]
        if writer and writer.last and own:
            return writer
        # A rank that the other run lacked has no files of its own, and must still raise with the rest.
        if own or (others and _world_size_in(others[0]) not in (None, world[1])):
            raise ValueError(f"{path} holds another run's dump, which this one would mix with; remove it first")
        if not writer or writer.last:
            writer = _writers[path, world] = Writer(path)
        return writer


def _world_size_in(path: Path) -> int | None:
    with suppress(ValueError):
        return files.load(path)[1].get("world_size")
    return None
