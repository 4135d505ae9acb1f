"""ShardedTensor: its state and its own methods. `dispatch` adds torch's ops to it."""

from __future__ import annotations

import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, strided
from torch.distributed import ProcessGroup

from sharded.comm import Group, group_of, subgroup_of
from sharded.comm.reshard import gather_to, reshard
from sharded.compat import forbid_data_ptr, make_wrapper
from sharded.errors import ShapeError, ShardingError
from sharded.layout import Layout
from sharded.layout.moves import same_shards
from sharded.layout.planner import plan_moves
from sharded.specs.metadata import Shard, ShardedTensorMetadata, TensorProperties
from sharded.specs.placing import check_plain, check_rank, group_for, place, place_shards, placements_of, spec_for
from sharded.specs.spec import ShardingSpec, shards_of
from sharded.tensor import dtensors
from sharded.tensor.autograd import forward_only, guarded, needs_guard
from sharded.tensor.form import Form, contiguous_form, pending_form
from sharded.tensor.state import AliasState, DeferredResidual, with_ref

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class ShardedTensor(Tensor):
    """A tensor that is split across ranks. It has the whole tensor's shape, and holds this rank's shard.

    Make one with `shard_tensor`, `from_local` or `from_partial`. Every rank must run the same ops on it.
    """

    _local: Tensor  # never requires grad; while a sum is pending, never written
    _form: Form
    _memory: AliasState | None = None
    _addend: DeferredResidual | None = None  # to be added once the pending sum is reduced
    _has_base = False

    def __new__(cls, *args: Any, **kwargs: Any) -> ShardedTensor:
        raise TypeError("make a ShardedTensor with shard_tensor, ShardedTensor.from_local or .from_partial")

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten._local_scalar_dense.default or func is torch.ops.aten.item.default:
            return args[0].full_tensor().item()  # torch is reading an argument as a number
        raise ShardingError(f"{func} was called in a way that bypasses __torch_function__; pass it .full_tensor()")

    @staticmethod
    @forward_only
    def from_local(local: Tensor, spec: ShardingSpec, process_group: ProcessGroup | None = None) -> ShardedTensor:
        """Wraps each rank's shard, of any length. A contiguous shard on the spec's device is not copied."""
        group = group_for(spec, process_group)
        layout, device = place_shards(group, local, spec)
        return _wrap_exposed(plain(local).to(device), Form(group, layout))

    @staticmethod
    @forward_only
    def from_partial(local: Tensor, process_group: ProcessGroup | None = None) -> ShardedTensor:
        """The sum over ranks of `local`, to be reduced when it is needed. No op changes `local`."""
        check_plain(local, "local")
        if local.dtype is torch.bool:
            raise ValueError("from_partial: bool tensors have no sum of their own dtype; cast to an integer dtype")
        return _wrap_exposed(plain(local), pending_form(group_of(process_group), local.shape))

    @staticmethod
    def from_dtensor(tensor: DTensor) -> ShardedTensor:
        """Shares the DTensor's shards. Strided shards, and pending reductions other than sums, are resolved first."""
        return _from_foreign(*dtensors.unpack(tensor))

    def to_dtensor(self) -> DTensor:
        """Shares the shards if they lie as DTensor would cut them, and otherwise moves a copy."""
        self._add_addend("to_dtensor")
        layout = dtensors.nearest_layout(self._form.layout)
        return dtensors.pack(self._to_foreign(layout), Form(self._form.group, layout, self._form.strides))

    @forward_only
    def _to_foreign(self, layout: Layout) -> Tensor:
        # Deferred sums may read a pending buffer that only we could reach, and a snapshot must stay unwritten.
        memory = self._shared_memory()
        if same_shards(self._form.layout, layout) and not memory.read_only and (memory.exposed or not layout.pending):
            memory.expose()
            return self._local.detach()
        return self._form.arrange(self._local_as(layout, "to_dtensor", copy=True))

    @forward_only
    def local_tensor(self) -> Tensor:
        """This rank's shard, not a copy."""
        self._reduced_layout("local_tensor")
        self._shared_memory().expose()
        return self._local.detach()

    def local_shards(self) -> list[Shard]:
        """A list of exactly one shard, which may be empty."""
        shards = self.metadata().shards_metadata
        return [Shard(self.local_tensor(), shards[self._form.group.rank])]

    def sharding_spec(self) -> ShardingSpec:
        """A new spec that reproduces this layout."""
        return spec_for(self._form.group, self._reduced_layout("sharding_spec"), self._local.device)

    def metadata(self) -> ShardedTensorMetadata:
        """A new description of every rank's shard."""
        shards = shards_of(self._reduced_layout("metadata"), placements_of(self._form.group, self._local.device))
        return ShardedTensorMetadata(shards, self.shape, TensorProperties(self.dtype, self.requires_grad))

    @property
    def _metadata(self) -> ShardedTensorMetadata:
        # Kept, because code written for torch's ShardedTensor sorts it in place and then reads it again.
        state, kept = self.__dict__.get("_kept_metadata", (None, None))
        if state != (self._form, self.requires_grad):
            kept = self.metadata()
            self.__dict__["_kept_metadata"] = (self._form, self.requires_grad), kept
        return kept

    @forward_only
    def full_tensor(self) -> Tensor:
        """The whole tensor on every rank, in new memory."""
        return self._local_as(self._form.layout.whole(), "full_tensor", copy=True)

    def gather(self, *args: Any, **kwargs: Any) -> Any:
        """`gather(*, dst=0, out=None)` writes the whole tensor into `out` on rank `dst`. Others ignore their `out`.

        With `dim` and `index`, or positional arguments, this is torch's own `gather`.
        """
        if args or "dim" in kwargs or "index" in kwargs:
            return torch.gather(self, *args, **kwargs)
        return self._gather(**kwargs)

    def _gather(self, *, dst: int = 0, out: Tensor | None = None) -> Tensor | None:
        group = self._form.group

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
        self._add_addend("gather")
        fill = partial(gather_to, group, self._local, self._form.layout, dst, target, "gather")
        if needs_guard((self, target)):
            guarded("gather", (self, target), fill, written=target)
        else:
            fill()
        return target

    @forward_only
    def redistribute(self, spec: ShardingSpec) -> ShardedTensor:
        """A new tensor with these values, laid out as `spec` says."""
        layout, device = self._destination(spec, "redistribute")
        return wrap(self._local_as(layout, "redistribute", copy=True).to(device), Form(self._form.group, layout))

    def reshard(self, spec: ShardingSpec) -> ShardedTensor:
        """Moves the shards in place to where `spec` says, and returns `self`."""
        layout, device = self._destination(spec, "reshard")
        if layout is self._form.layout and device == self._local.device:
            return self
        old = self._memory
        if old and old.viewed and not layout.pending:
            self._settle("reshard")
        self._become(self._like_self(self._local_as(layout, "reshard", copy=True).to(device)), layout)
        if old and (old.read_only or (self._has_base and not isinstance(self, torch.nn.Parameter))):
            self._shared_memory().read_only = old.read_only or "it is a view that was resharded"
        elif old and old.viewed:
            old.read_only = "it is a view of a tensor that has since been resharded"
        if old and old.history is not None:
            self._shared_memory().history = old.history
        self._has_base = False
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        layout, rank = self._form.layout, self._form.group.rank
        held = "" if not layout.split_dims else f"; rank {rank} holds {[list(span) for span in layout.box(rank)]}"
        return f"ShardedTensor({layout}, {self.dtype}, {self.device}{held})"

    def __format__(self, format_spec: str) -> str:
        if format_spec:
            raise TypeError(
                "formatting never communicates, so it can't show a ShardedTensor's value; call .item() first"
            )
        return repr(self)

    # These two make `Module.to` replace a parameter whole, where it would otherwise leave a stale dtype.

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Form, DeferredResidual | None]]:
        return ["_local"], (self._form, self._addend)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], state: tuple[Form, DeferredResidual | None], *_: Any
    ) -> ShardedTensor:
        tensor = wrap(inner["_local"], state[0])
        tensor._addend = state[1]
        return tensor

    # The rest is for the package's own ops.

    def _reduced_layout(self, what: str) -> Layout:
        if self._form.layout.pending:
            raise ShardingError(
                f"{what}: this tensor is a pending sum, and has no shards yet; call .reshard(spec) or .full_tensor()"
            )
        if self._form.layout.owner is not None:
            raise ShardingError(f"{what}: this scalar has no dim to describe its shards by; call .full_tensor()")
        return self._form.layout

    def _destination(self, spec: ShardingSpec, op: str) -> tuple[Layout, torch.device]:
        layout, device = place(self._form.group, spec, self.shape, self._local, may_be_pending=True)
        if layout.pending:
            self._add_addend(op)
        # An all-to-all with different specs would scramble the data. On a GPU this check would stall the stream.
        if self.is_cpu and any(move.kind == "all_to_all" for move in plan_moves(self._form.layout, layout)):
            self._form.group.agree_on(op, {"spec": layout.spans_text()})
        return layout, device

    def _shared_memory(self) -> AliasState:
        if self._memory is None:
            self._memory = AliasState()
        return self._memory

    def _local_as(self, layout: Layout, op: str, *, copy: bool = False) -> Tensor:
        """This rank's part of the value, under another layout."""
        self._add_addend(op)
        return reshard(self._form.group, self._local, self._form.layout, layout, op, copy=copy)

    def _become(self, local: Tensor, layout: Layout) -> None:
        """Moves to a new, contiguous buffer that holds the same value."""
        self._local, self._form = local, contiguous_form(self._form.group, layout)
        self._memory = self._addend = None

    def _view(self, local: Tensor, form: Form) -> ShardedTensor:
        view, memory = wrap(local, form), self._memory or self._shared_memory()
        if form.layout.pending:
            if not memory.viewed:
                memory.partial, memory.members = self._local, (weakref.ref(self),)
            memory.members = with_ref(memory.members, view)
        view._memory, view._has_base, memory.viewed = memory, True, True
        return view

    def _placeholder(self, shape: tuple[int, ...]) -> Tensor:
        """For a view of which this rank holds nothing. It is an inference tensor just when the owner's part is."""
        if self._local.is_inference() == torch.is_inference_mode_enabled():
            return self._local.new_zeros(shape)
        with torch.inference_mode(self._local.is_inference()):
            return self._local.new_zeros(shape)

    def _add_addend(self, op: str) -> None:
        if addend := self._addend:
            total = reshard(self._form.group, self._local, self._form.layout, addend.layout, op, copy=True)
            self._become(self._like_self(total.add_(addend.rows)), addend.layout)

    def _like_self(self, local: Tensor) -> Tensor:
        """Settling is invisible, so under inference mode it must not leave an ordinary tensor unwritable outside."""
        if local.is_inference() and not self._local.is_inference():
            with torch.inference_mode(False):
                return local.clone()
        return local

    def _settle(self, op: str) -> None:
        """Reduces a pending sum in place, along with its base and that base's other views."""
        self._add_addend(op)
        if not self._form.layout.pending:
            return
        memory = self._shared_memory()
        base, members = (memory.partial, [ref() for ref in memory.members]) if memory.viewed else (self._local, [self])
        group, layout = self._form.group, self._form.layout
        total = subgroup_of(group, layout.grid, layout.pending).group.reduce(base, op)
        if not base.is_contiguous():
            total = torch.empty_like(base).copy_(total)
        total = self._like_self(total)
        for member in members:
            if member is not None and member._memory is memory:  # one that was resharded has left
                old, form = member._local, member._form
                if form.layout.holds_elements(group.rank):  # other ranks have a placeholder, which is no view
                    offset = old.storage_offset() - base.storage_offset()
                    member._local = total.as_strided(old.shape, old.stride(), offset)
                member._form = Form(form.group, form.layout.summed(), form.strides)
        memory.partial, memory.members, memory.exposed = total, (), False

    def _before_write(self, op: str) -> None:
        if self._local.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError("Inplace update to inference tensor outside InferenceMode is not allowed.")
        if self._memory and self._memory.read_only:
            raise ShardingError(f"{op}: this tensor is a read-only snapshot, as {self._memory.read_only}; .clone() it")
        if self._form.layout.pending:
            self._settle(op)
        if self._memory:
            self._memory.reclaim()


def wrap(local: Tensor, form: Form) -> ShardedTensor:
    tensor = make_wrapper(ShardedTensor, form.shape, None, None, None, local.dtype, strided, local.device)
    forbid_data_ptr(tensor)  # it has no data of its own, and DLPack would hand out a null pointer
    tensor._local = local
    tensor._form = form
    return tensor


def wrap_result(local: Tensor, form: Form) -> Tensor:
    """A result that is whole on every rank is a plain tensor."""
    return local if form.layout.is_whole else wrap(local, form)


def _wrap_exposed(local: Tensor, form: Form) -> ShardedTensor:
    tensor = wrap(form.arrange(local.detach()), form)
    tensor._shared_memory().expose()
    return tensor


@forward_only
def _from_foreign(local: Tensor, form: Form) -> ShardedTensor:
    return _wrap_exposed(local, form)


def plain(tensor: Tensor) -> Tensor:
    """Without the marking of a subclass such as ReplicatedTensor, which results would inherit."""
    if type(tensor) is Tensor or type(tensor) is torch.nn.Parameter:
        return tensor
    if hasattr(tensor, "__tensor_flatten__"):  # it has no memory of its own for a kernel to read
        raise ShardingError(f"a {type(tensor).__name__} can't be used here; pass a plain tensor")
    return tensor.as_subclass(Tensor)


def local_as(tensor: Tensor, layout: Layout, group: Group, op: str) -> Tensor:
    """This rank's part of any tensor under `layout`. A plain tensor counts as replicated."""
    if not isinstance(tensor, ShardedTensor):
        return plain(tensor) if layout.is_whole else reshard(group, plain(tensor), layout.whole(), layout, op)
    if tensor._form.group is not group:
        raise ShardingError(f"{op}: the operands belong to different process groups")
    return tensor._local_as(layout, op)
