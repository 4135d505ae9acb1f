"""ShardedTensor and the methods that it has beyond torch's. `sharded.install` adds torch's ops to it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from sharded.comm import Group, group_of
from sharded.comm.reshard import gather_to, reshard
from sharded.compat import PLAIN_TYPES
from sharded.errors import ShapeError, ShardingError
from sharded.layout import Layout
from sharded.layout.moves import same_shards
from sharded.layout.planner import find_moves
from sharded.specs.metadata import Shard, ShardedTensorMetadata, TensorProperties
from sharded.specs.placing import check_plain, check_rank, group_for, place, place_shards, placements_of, spec_for
from sharded.specs.spec import ShardingSpec, shards_of
from sharded.tensor import dtensors, state
from sharded.tensor.autograd import (
    GradientTarget,
    converted,
    is_recording,
    keeps_value,
    local_gradient,
    refuse_backward,
    strided,
)
from sharded.tensor.form import Form, pending_form
from sharded.tensor.state import StatefulTensor, finish_add, form_of, has_segments, local_of, moved_local

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_NO_SPEC = (
    "this weight is fused or has repeated heads, so no spec describes it; use its .full_tensor() or .redistribute(spec)"
)

ENTRY_NAME = "_entry_name"  # of a tensor that comes from a state dict


class ShardedTensor(StatefulTensor):
    """A tensor that is split across ranks. It has the whole tensor's shape, and holds this rank's shard.

    Make one with `shard_tensor`, `from_local` or `from_partial`, and then use ordinary torch ops on it. Every rank
    must run the same ops in the same order.

    Example:
        >>> x = sharded.shard_tensor(torch.arange(6.0).view(2, 3), sharded.ChunkShardingSpec(0, [0, 1]))
        >>> x.shape, x.local_tensor().shape
        (torch.Size([2, 3]), torch.Size([1, 3]))
        >>> (x * 2).sum().item()
        30.0
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> ShardedTensor:
        raise TypeError("make a ShardedTensor with shard_tensor, ShardedTensor.from_local or .from_partial")

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotImplementedError  # `sharded.install` replaces it

    @staticmethod
    def from_local(local: Tensor, spec: ShardingSpec, process_group: ProcessGroup | None = None) -> ShardedTensor:
        """Makes one tensor of the shards that the ranks already hold. They may have any lengths.

        Args:
            local: This rank's shard. It is not copied if it is contiguous and on the spec's device.
            spec: A `ChunkShardingSpec` or a `MeshShardingSpec`, which says on which dims the shards meet.
            process_group: The ranks that hold the shards. It defaults to all of them.

        Example:
            >>> mine = torch.full((dist.get_rank() + 1,), dist.get_rank())
            >>> sharded.ShardedTensor.from_local(mine, sharded.ChunkShardingSpec(0, [0, 1])).tolist()
            [0, 1, 1]
        """
        group = group_for(spec, process_group)
        layout, device = place_shards(group, local, spec)
        return from_shard(plain(local).to(device), Form(group, layout), "from_local")

    @staticmethod
    def from_partial(local: Tensor, process_group: ProcessGroup | None = None) -> ShardedTensor:
        """Makes a pending sum: the sum of every rank's `local`, which is reduced only when an op needs it.

        Args:
            local: This rank's term of the sum. No op changes it.
            process_group: The ranks that hold the terms. It defaults to all of them.

        Example:
            >>> term = torch.tensor([1.0, 2.0]) * (dist.get_rank() + 1)
            >>> sharded.ShardedTensor.from_partial(term).full_tensor()
            tensor([3., 6.])
        """
        check_plain(local, "local")
        if local.dtype is torch.bool:
            raise ValueError("from_partial: bool tensors have no sum of their own dtype; cast to an integer dtype")
        return from_shard(plain(local), pending_form(group_of(process_group), local.shape), "from_partial")

    @staticmethod
    def from_dtensor(tensor: DTensor) -> ShardedTensor:
        """Converts a DTensor, and shares its shards.

        Args:
            tensor: The DTensor. Strided shards, and pending reductions other than sums, are resolved first.

        Example:
            >>> from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
            >>> theirs = distribute_tensor(torch.arange(4), init_device_mesh("cpu", (2,)), [Shard(0)])
            >>> sharded.ShardedTensor.from_dtensor(theirs).tolist()
            [0, 1, 2, 3]
        """
        return from_shard(*dtensors.unpack(tensor), "from_dtensor")

    def to_dtensor(self) -> DTensor:
        """Converts to a DTensor. It shares the shards if they lie as DTensor would cut them, and else gets a copy.

        Example:
            >>> x = sharded.ones(sharded.ChunkShardingSpec(1, [0, 1]), 2, 4)
            >>> x.to_dtensor().placements
            (Shard(dim=1),)
        """
        finish_add(self, "to_dtensor")
        form = form_of(self)
        layout = dtensors.nearest_layout(form.layout)
        return dtensors.pack(
            self._shard(partial(self._to_foreign, layout), layout), Form(form.group, layout, form.strides)
        )

    def _shard(self, compute: Callable[[], Tensor], layout: Layout) -> Tensor:
        """Ranks that hold the same elements must give them the same gradient, since the loss counts once."""
        form = Form(form_of(self).group, layout.summed())
        return converted(
            self, compute, lambda each: wrap_result(strided(each).contiguous(), form), takes_any_gradient=False
        )

    def _to_foreign(self, layout: Layout) -> Tensor:
        if state.can_expose(self) and same_shards(form_of(self).layout, layout):
            state.expose(self)
            return local_of(self).detach()
        return form_of(self).arrange(moved_local(self, layout, "to_dtensor", copy=True))

    def local_tensor(self) -> Tensor:
        """This rank's shard as a plain tensor. It is not a copy, so a write to it changes this tensor.

        For a fused weight, it is this rank's segments, end to end. A pending sum has no shards yet, and raises.

        Example:
            >>> x = sharded.shard_tensor(torch.arange(4), sharded.ChunkShardingSpec(0, [0, 1]))
            >>> x.local_tensor().tolist() == [[0, 1], [2, 3]][dist.get_rank()]
            True
        """
        layout = self._reduced_layout("local_tensor")
        state.expose(self)
        return self._shard(local_of(self).detach, layout) if is_recording([self]) else local_of(self).detach()

    def local_shards(self) -> list[Shard]:
        """This rank's shard together with its place in the whole tensor.

        The list has exactly one shard, which may be empty. For a fused weight it has one for each segment, and other
        ranks may hold some of the same.

        Example:
            >>> (shard,) = sharded.ones(sharded.ChunkShardingSpec(0, [0, 1]), 4, 3).local_shards()
            >>> shard.tensor.shape, shard.metadata.shard_offsets == [2 * dist.get_rank(), 0]
            (torch.Size([2, 3]), True)
        """
        form = form_of(self)
        mine = [each for each in self.metadata().shards_metadata if each.placement.rank() == form.group.rank]
        dim = form.layout.segmented_dim
        if dim is None:
            return [Shard(self.local_tensor(), mine[0])]
        parts = self.local_tensor().split([each.shard_sizes[dim] for each in mine], dim)
        return [Shard(part, each) for part, each in zip(parts, mine, strict=True)]

    def sharding_spec(self) -> ShardingSpec:
        """A new spec that splits a tensor of this shape as this one is split.

        Example:
            >>> sharded.ones(sharded.ChunkShardingSpec(0, [0, 1]), 4, 3).T.sharding_spec()
            ChunkShardingSpec(dim=1, placements=['rank:0/cpu', 'rank:1/cpu'], sizes=None)
        """
        if has_segments(self):
            raise ShardingError(_NO_SPEC)
        return spec_for(form_of(self).group, self._reduced_layout("sharding_spec"), self.device)

    def metadata(self) -> ShardedTensorMetadata:
        """A new description of every rank's shard. It needs no communication.

        Example:
            >>> x = sharded.ones(sharded.ChunkShardingSpec(0, [0, 1]), 5, 3)
            >>> [(shard.shard_offsets, shard.shard_sizes) for shard in x.metadata().shards_metadata]
            [([0, 0], [3, 3]), ([3, 0], [2, 3])]
        """
        shards = shards_of(self._reduced_layout("metadata"), placements_of(form_of(self).group, self.device))
        return ShardedTensorMetadata(shards, self.shape, TensorProperties(self.dtype, self.requires_grad))

    @property
    def _metadata(self) -> ShardedTensorMetadata:
        # Kept, because code written for torch's ShardedTensor sorts it in place and then reads it again.
        described, kept = self.__dict__.get("_kept_metadata", (None, None))
        current = form_of(self), self.requires_grad
        if described != current:
            kept = self.metadata()
            self.__dict__["_kept_metadata"] = current, kept
        return kept

    @keeps_value
    def full_tensor(self) -> Tensor:
        """The whole tensor on every rank, as a plain tensor in new memory.

        Example:
            >>> sharded.shard_tensor(torch.arange(5), sharded.ChunkShardingSpec(0, [0, 1])).full_tensor()
            tensor([0, 1, 2, 3, 4])
        """
        if name := vars(self).get(ENTRY_NAME):  # a set of names has another order in each process
            form_of(self).group.ledger.note("full_tensor", {"the entry of the state dict": name})
        return moved_local(self, form_of(self).layout.whole(), "full_tensor", copy=True)

    def gather(self, *args: Any, **kwargs: Any) -> Any:
        """`gather(dst=0, out=...)` writes the whole tensor into `out` on one rank. All ranks must call it.

        Args:
            *args: With positional arguments, or with `dim` and `index`, this is torch's own `gather`.
            **kwargs: `dst` is the rank that receives the tensor, and defaults to 0. `out` is a plain tensor of the
                same shape and dtype. Other ranks may leave it out, and theirs is ignored.

        Returns:
            `out` on rank `dst`, and None on the others.

        Example:
            >>> x = sharded.ones(sharded.ChunkShardingSpec(0, [0, 1]), 3)
            >>> whole = x.gather(dst=0, out=torch.empty(3))
            >>> whole.tolist() == [1, 1, 1] if dist.get_rank() == 0 else whole is None
            True
        """
        if args or "dim" in kwargs or "index" in kwargs:
            return torch.gather(self, *args, **kwargs)
        return self._gather(**kwargs)

    def _gather(self, *, dst: int = 0, out: Tensor | None = None) -> Tensor | None:
        group = form_of(self).group

        def check_arguments() -> tuple[Tensor | None, dict[str, Any]]:
            facts = {"dst": check_rank(group, dst, "dst")}
            if group.rank != dst:
                return None, facts
            if out is None:
                raise ValueError(f"gather: rank {dst} must pass out, a {self.dtype} tensor of shape {list(self.shape)}")
            check_plain(out, "gather: out")
            if out.shape != self.shape:
                raise ShapeError(f"gather: out has shape {list(out.shape)}, but the tensor has {list(self.shape)}")
            if out.dtype != self.dtype:
                raise ValueError(f"gather: out has dtype {out.dtype}, but the tensor has {self.dtype}")
            if any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)):
                raise ValueError("gather: out is an expanded tensor, whose elements share memory")
            out.copy_(out)  # raises now, and so on every rank, if autograd or inference mode forbids the write
            return out, facts

        target = group.run_and_agree("gather", check_arguments)
        finish_add(self, "gather")
        whole = target if target is None or not is_recording([self, target]) else torch.empty_like(target)
        gather_to(group, local_of(self), form_of(self).layout, dst, whole, "gather")
        if target is not None and whole is not target:
            target.copy_(converted(self, lambda: whole, lambda _: refuse_backward("gather; use .full_tensor()")))
        return target

    @keeps_value
    def redistribute(self, spec: ShardingSpec) -> ShardedTensor:
        """A new tensor with these values, split in another way. This one stays as it is.

        Args:
            spec: How to split the new tensor.

        Example:
            >>> rows = sharded.ones(sharded.ChunkShardingSpec(0, [0, 1]), 4, 6)
            >>> rows.redistribute(sharded.ChunkShardingSpec(1, [0, 1])).local_tensor().shape
            torch.Size([4, 3])
        """
        layout, device = self._destination(spec, "redistribute")
        local = moved_local(self, layout, "redistribute", copy=True)
        return wrap(local.to(device), Form(form_of(self).group, layout))

    def reshard(self, spec: ShardingSpec) -> ShardedTensor:
        """Splits this tensor in another way, in place, and returns it. Its earlier views become read-only.

        Args:
            spec: How to split it.

        Example:
            >>> x = sharded.ones(sharded.ChunkShardingSpec(0, [0, 1]), 4, 6)
            >>> x.reshard(sharded.ChunkShardingSpec(1, [0, 1])) is x, x.local_tensor().shape
            (True, torch.Size([4, 3]))
        """
        if has_segments(self) and isinstance(self, torch.nn.Parameter):  # no spec could bring it back
            raise ShardingError(_NO_SPEC)
        layout, device = self._destination(spec, "reshard")
        if layout is not form_of(self).layout or device != self.device:
            state.move_in_place(self, layout, device, "reshard")
            if self.is_leaf and self.grad is not None:
                with torch.no_grad():
                    self.grad = GradientTarget.of(self).receive(self.grad, "reshard").to(device)
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        layout, rank = form_of(self).layout, form_of(self).group.rank
        kind = f"{self.dtype}, {self.device}"
        if (dim := layout.segmented_dim) is not None:
            held = [list(span) for span in layout.held(rank, dim)]
            return f"ShardedTensor({list(self.shape)}, {kind}; rank {rank} holds {held} of dim {dim})"
        if layout.split_dims:
            return f"ShardedTensor({layout}, {kind}; rank {rank} holds {[list(span) for span in layout.box(rank)]})"
        return f"ShardedTensor({layout}, {kind})"

    def __format__(self, format_spec: str) -> str:
        if format_spec:
            raise TypeError(
                "formatting never communicates, so it can't show a ShardedTensor's value; call .item() first"
            )
        return repr(self)

    def _reduced_layout(self, what: str) -> Layout:
        layout = form_of(self).layout
        if layout.pending:
            raise ShardingError(
                f"{what}: this tensor is a pending sum, and has no shards yet; call .reshard(spec) or .full_tensor()"
            )
        if layout.owner is not None:
            raise ShardingError(f"{what}: this scalar has no dim to describe its shards by; call .full_tensor()")
        return layout

    def _destination(self, spec: ShardingSpec, op: str) -> tuple[Layout, torch.device]:
        group = form_of(self).group
        layout, device = place(group, spec, self.shape, local_of(self), may_be_pending=True)
        if layout.pending:
            finish_add(self, op)
        # An all-to-all with different specs would scramble the data.
        if any(move.kind == "all_to_all" for move in find_moves(form_of(self).layout, layout)):
            group.ledger.note(op, {"the spec": layout.spans_text()})
        return layout, device


# Makes a ShardedTensor of this rank's buffer and a form.
wrap: Callable[[Tensor, Form], ShardedTensor] = partial(state.new_tensor, ShardedTensor)


def wrap_result(local: Tensor, form: Form) -> Tensor:
    """As `wrap`, but a result that is whole on every rank is a plain tensor."""
    return local if form.layout.is_whole else wrap(local, form)


def from_shard(local: Tensor, form: Form, op: str) -> ShardedTensor:
    """The user keeps `local`, which gets this rank's part of the gradient."""

    def compute() -> ShardedTensor:
        tensor = wrap(form.arrange(local.detach()), form)
        state.expose(tensor)
        return tensor

    return converted(local, compute, lambda gradient: local_gradient(gradient, form.layout, form.group, op, copy=True))


def plain(tensor: Tensor) -> Tensor:
    """The tensor without the mark of a subclass such as ReplicatedTensor, which results would inherit."""
    if type(tensor) in PLAIN_TYPES:
        return tensor
    if hasattr(tensor, "__tensor_flatten__"):  # it has no memory of its own for a kernel to read
        raise ShardingError(f"a {type(tensor).__name__} can't be used here; pass a plain tensor")
    return tensor.as_subclass(Tensor)


def local_as(tensor: Tensor, layout: Layout, group: Group, op: str) -> Tensor:
    """This rank's part of any tensor under `layout`. A plain tensor counts as replicated."""
    if not isinstance(tensor, ShardedTensor):
        return plain(tensor) if layout.is_whole else reshard(group, plain(tensor), layout.whole(), layout, op)
    if form_of(tensor).group is not group:
        raise ShardingError(f"{op}: the operands belong to different process groups")
    return moved_local(tensor, layout, op)


@keeps_value
def joined_copy(tensor: ShardedTensor, op: str) -> ShardedTensor:
    """A copy of a tensor that has segments, in the nearest layout that has none."""
    form = form_of(tensor)
    joined = Form(form.group, form.layout.joined(), form.strides)
    return wrap(joined.arrange(moved_local(tensor, joined.layout, op, copy=True)), joined)


@keeps_value
def moved_copy(tensor: Tensor, form: Form, op: str) -> Tensor:
    """A copy of any tensor that lies as `form` says."""
    if isinstance(tensor, ShardedTensor):
        return wrap_result(form.arrange(moved_local(tensor, form.layout, op, copy=True)), form)
    return wrap_result(form.arrange(local_as(tensor, form.layout, form.group, op).clone()), form)


def rounded(result: Tensor, dtype: torch.dtype, op: str) -> Tensor:
    """`result.to(dtype)`. A pending sum is reduced first, and is still a ShardedTensor, as it is in other dtypes."""
    if type(result) is not ShardedTensor or not form_of(result).layout.pending:
        return result.to(dtype)
    form = form_of(result)
    total = Form(form.group, form.layout.summed(), form.strides)
    return converted(
        result,
        lambda: wrap(total.arrange(moved_local(result, total.layout, op).to(dtype)), total),
        lambda gradient: gradient,
    )
