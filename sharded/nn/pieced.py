"""The parameter of a fused layer, or of one whose heads are repeated."""

from __future__ import annotations

import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from sharded import compat, ops  # noqa: F401 (its methods must be on ShardedTensor before they are undone below)
from sharded.errors import ShardingError
from sharded.nn.pieces import Pieces
from sharded.specs.metadata import Shard, ShardedTensorMetadata, ShardMetadata, TensorProperties
from sharded.specs.placing import placements_of
from sharded.specs.spec import ChunkShardingSpec, ShardingSpec
from sharded.tensor.autograd import forward_only, guarded, needs_guard
from sharded.tensor.sharded_tensor import ShardedTensor

FORMAT_VERSION = 1

_DESCRIBING = {
    *("__get__", "__set__", "__dir__", "__len__", "dim", "element_size", "is_complex", "is_contiguous", "ndimension"),
    *(
        "is_floating_point",
        "nelement",
        "numel",
        "requires_grad_",
        "size",
        "stride",
        "_has_compatible_shallow_copy_type",
    ),
}
_TRANSPOSES = {Tensor.T.__get__, Tensor.mT.__get__, Tensor.H.__get__, Tensor.mH.__get__}  # type: ignore[attr-defined]
_CONVERTING = {
    *("bfloat16", "clone", "contiguous", "cpu", "cuda", "double", "empty_like", "float", "half", "to", "type"),
    "zeros_like",
}
_WRITING = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__"}


class PiecedTensor(ShardedTensor):
    """Has the original's shape and element order, though a rank holds several spans of it, or shares some.

    So `state_dict` and checkpoints need no translation. Conversions and copies are local. Any other op runs on a
    joined copy, which is read-only except to an in-place op on this tensor itself.
    """

    _pieces: Pieces
    _dim: int

    @property
    def _form(self) -> NoReturn:  # type: ignore[override]
        raise ShardingError(
            "this weight is fused or has repeated heads, so no spec describes it; "
            "use its .full_tensor() or .redistribute(spec)"
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _DESCRIBING and func not in _TRANSPOSES:
            with compat.without_subclasses():
                return func(*args, **kwargs)
        first: Any = args[0] if args else kwargs.get("tensor", kwargs.get("input"))
        writes = isinstance(first, cls) and (name in _WRITING or (name.endswith("_") and not name.endswith("__")))
        inputs = (*args, *kwargs.values())
        if needs_guard(inputs):
            return guarded(name, inputs, lambda: func(*args, **kwargs), first if writes else None)
        if name in _CONVERTING and args and isinstance(first, cls):
            args, kwargs = compat.tree_map_only(ShardedTensor, lambda each: each._local, (args, kwargs))
            local = func(*args, **kwargs)
            return first if local is first._local else first._like(local) if isinstance(local, Tensor) else local
        if writes:
            return first._write(name, func, args, kwargs)
        args, kwargs = compat.tree_map_only(cls, lambda each: each._joined(name), (args, kwargs))
        return func(*args, **kwargs)

    def _like(self, local: Tensor) -> PiecedTensor:
        return pieced(local, self._pieces, self._dim)

    def _joined(self, op: str) -> ShardedTensor:
        joined = self._pieces.join(self._local, self._dim, op)
        joined._shared_memory().read_only = "it is part of a weight that is fused or has repeated heads"
        return joined

    @forward_only
    def _tiled(self, op: str) -> ShardedTensor:
        """With one span for each rank, and no repeats."""
        joined = self._joined(op)
        even = ChunkShardingSpec(self._dim, range(self._pieces.group.size))
        return joined.redistribute(even) if joined._form.layout.is_whole else joined

    def _write(self, op: str, func: Any, args: tuple, kwargs: dict[str, Any]) -> PiecedTensor:
        if op == "copy_" and len(args) > 1 and isinstance(args[1], Tensor) and args[1].shape == self.shape:
            self._local.copy_(buffer_of(args[1], self._pieces, self._dim, op))
            return self
        whole = self.full_tensor()
        args, kwargs = compat.tree_map_only(PiecedTensor, lambda each: whole if each is self else each, (args, kwargs))
        func(*args, **kwargs)
        if whole.shape != self.shape:
            raise ShardingError(f"{op} would change the shape of a ShardedTensor in place, which can't be done")
        # Rank 0's, since random values would otherwise differ between the copies of a repeated head.
        self._local.copy_(self._pieces.take(self._pieces.group.broadcast(whole, 0, op), self._dim, op))
        return self

    def detach(self) -> PiecedTensor:
        return self._like(self._local)

    @property
    def data(self) -> PiecedTensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if getattr(value, "_local", None) is not self._local:  # as `x.data += 1` assigns
            raise ShardingError("the .data of a ShardedTensor can't be assigned; replace the parameter instead")

    @forward_only
    def local_tensor(self) -> Tensor:
        """This rank's spans, end to end. It is not a copy."""
        return self._local.detach()

    def local_shards(self) -> list[Shard]:
        """Views of this rank's spans. Other ranks may hold some of the same."""
        shards = self._shards(self._pieces.group.rank)
        parts = self.local_tensor().split([shard.shard_sizes[self._dim] for shard in shards], self._dim)
        return [Shard(part, shard) for part, shard in zip(parts, shards, strict=True)]

    def metadata(self) -> ShardedTensorMetadata:
        shards = [shard for rank in range(self._pieces.group.size) for shard in self._shards(rank)]
        return ShardedTensorMetadata(shards, self.shape, TensorProperties(self.dtype, self.requires_grad))

    def _shards(self, rank: int) -> list[ShardMetadata]:
        placement, shards = placements_of(self._pieces.group, self.device)[rank], []
        for start, stop in self._pieces.spans[rank] or [(self._pieces.length,) * 2]:
            shards.append(shard := ShardMetadata([0] * self.ndim, list(self.shape), placement))
            shard.shard_offsets[self._dim], shard.shard_sizes[self._dim] = start, stop - start
        return shards

    @forward_only
    def full_tensor(self) -> Tensor:
        return self._joined("full_tensor").full_tensor()

    def _gather(self, **options: Any) -> Tensor | None:
        return self._joined("gather").gather(**options)

    @forward_only
    def redistribute(self, spec: ShardingSpec) -> ShardedTensor:
        return self._joined("redistribute").redistribute(spec)

    def to_dtensor(self) -> Any:
        return self._tiled("to_dtensor").to_dtensor()

    def _before_write(self, op: str) -> None:
        """Nothing borrows this buffer, and it is never a snapshot."""

    def __repr__(self) -> str:  # type: ignore[override]
        rank = self._pieces.group.rank
        held = f"rank {rank} holds {[list(span) for span in self._pieces.spans[rank]]} of dim {self._dim}"
        return f"ShardedTensor({list(self.shape)}, {self.dtype}, {self.device}; {held})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_local"], (self._pieces, self._dim)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], state: Any, *_: Any) -> PiecedTensor:
        return pieced(inner["_local"], *state)

    def __reduce_ex__(self, protocol: Any) -> tuple:
        state = {
            "version": FORMAT_VERSION,
            "packed": self._pieces.packed(self._local, self._dim),
            "length": self._pieces.length,
            "spans": self._pieces.spans,
            "requires_grad": self.requires_grad,
            "is_parameter": isinstance(self, nn.Parameter),
        }
        return rebuild, (state,)

    def __deepcopy__(self, memo: dict) -> Tensor:
        state = self.__reduce_ex__(None)[1][0]
        return rebuild(state | {"packed": state["packed"].clone()})


# ShardedTensor's shortcuts for torch's methods would pass by `__torch_function__`.
for _name, _method in vars(ShardedTensor).items():
    _inherited = _name not in vars(PiecedTensor) and _name not in ("__new__", "__format__", "gather")
    if _inherited and inspect.isfunction(_method) and hasattr(Tensor, _name):
        setattr(PiecedTensor, _name, getattr(Tensor, _name))
PiecedTensor.shape = Tensor.shape


def pieced(local: Tensor, pieces: Pieces, dim: int) -> PiecedTensor:
    shape = (*local.shape[:dim], pieces.length, *local.shape[dim + 1 :])
    tensor = compat.make_wrapper(PiecedTensor, shape, None, None, None, local.dtype, torch.strided, local.device)
    compat.forbid_data_ptr(tensor)
    tensor._local, tensor._pieces, tensor._dim = local, pieces, dim
    return tensor


def buffer_of(tensor: Tensor, pieces: Pieces, dim: int, op: str) -> Tensor:
    """As `Pieces.take`, for a tensor that may be in pieces itself."""
    if not isinstance(tensor, PiecedTensor):
        return pieces.take(tensor, dim, op)
    if tensor._dim == dim and (tensor._pieces is pieces or tensor._pieces == pieces):
        return tensor._local
    return pieces.take(tensor.full_tensor(), dim, op)


def rebuild(state: dict[str, Any]) -> Tensor:
    """Stored pickles call this by its module and name."""
    if state["version"] != FORMAT_VERSION:
        raise ShardingError(f"this shard has format version {state['version']}, which needs a newer torch-sharded")
    form = state["packed"]._form
    tensor = pieced(
        state["packed"]._local, Pieces(form.group, state["length"], state["spans"]), *form.layout.split_dims
    )
    return (nn.Parameter(tensor, False) if state["is_parameter"] else tensor).requires_grad_(state["requires_grad"])


torch.serialization.add_safe_globals([rebuild])
