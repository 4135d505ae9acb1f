"""The state of a sharded tensor: its shard, its form, its aliases and its deferred add.

This is the only module that touches those fields. The rest of the package reads them through these functions:

    local_of(tensor)               this rank's buffer
    form_of(tensor)                its group, layout and strides
    deferred_residual_of(tensor)   what is still to be added to its pending sum, or None
    contents_of(tensor)            those three at once
    is_view(tensor), has_views(tensor), is_snapshot(tensor), is_shared(tensor), share_memory(a, b)
    has_segments(value), value_form(tensor), following_form(tensor), origin_of(tensor), loose_views(tensor)

Two duties go with that. The buffer and the form are the tensor's whole value only once `finish_add` has run, which
`local_as` and the dispatcher see to. And whoever writes the buffer calls `before_write` first.

A snapshot keeps its buffer in another field. So each `local_of` first checks that its base has not been written, and
native dispatch, which doesn't find the buffer, leaves the call to Python. Other tensors pay nothing for that. A
tensor that could only copy what was assigned to its `.data` is guarded too, for as long as that can be written.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, strided
from torch.autograd.graph import increment_version

from sharded import compat
from sharded.comm import subgroup_of
from sharded.comm.reshard import reshard
from sharded.compat import forbid_data_ptr, make_wrapper
from sharded.errors import ShardingError
from sharded.kernels.modes import unobserved
from sharded.layout import Layout
from sharded.tensor.form import Form, contiguous_form
from sharded.tensor.watch import Watch

T = TypeVar("T", bound="StatefulTensor")

Remake = Callable[[Any], Tensor]  # takes a view of its argument with torch's own op
Origin = tuple[Any, Remake, bool]  # of a loose view: its base, how to make it again, and whether grad mode was on

_FEW_VIEWS = 8  # a write bumps the version counters of so many one by one


class DeferredResidual:
    """The residual of a deferred `residual + pending`: this rank's rows of it, and the layout that the sum will get."""

    def __init__(self, rows: Tensor, layout: Layout) -> None:
        self.rows, self.layout = rows, layout


class AliasState:
    """What a tensor and its views know about the buffer that they share. Most tensors never need one."""

    read_only = ""  # why a write must raise, if it must
    viewed = False
    written = False
    exposed = False  # users hold the buffer as a plain tensor, so we don't see their writes
    borrowers: list[weakref.ref[DeferredResidual]] | None = None  # deferred adds that read the buffer

    watch: weakref.ref[Watch] | None = None  # if snapshots have been taken of the buffer since its last write
    sources: tuple[Watch, ...] = ()  # if it is a snapshot's buffer itself, or lies on either side of a copied `.data`

    # For a pending sum with views: its whole buffer, and the tensors to repoint when it is reduced.
    partial: Tensor
    members: list[weakref.ref] | None = None

    views: list[weakref.ref] | None = None  # those that were made without autograd, outside inference mode
    tied_views: list[weakref.ref] | None = None  # those of them that have got their base's version counter since


class _GuardedBuffer:
    """What `_local` gives for a tensor that lacks that field."""

    def __get__(self, tensor: Any, owner: Any = None) -> Any:
        if tensor is None:
            return self
        buffer, aliases = tensor._guarded, tensor._aliases
        if not any(watch.is_stale() for watch in aliases.sources):
            if not aliases.read_only:
                aliases.sources = _unfinished(aliases.sources)
                if not aliases.sources:
                    tensor._local = vars(tensor).pop("_guarded")
            return buffer
        if aliases.read_only:
            raise ShardingError(
                f"this tensor is a snapshot, as {aliases.read_only}, and its base has been written since; "
                "take the view again, or .clone() it before the write to keep the old values"
            )
        raise ShardingError(
            "an assignment to .data has made this tensor one with another that is not split as it is, so they can't "
            "share memory, and the other has been written since; assign it again, or assign a .clone() of it"
        )


def _unfinished(watches: tuple[Watch, ...]) -> tuple[Watch, ...]:
    return tuple(each for each in watches if not each.is_over() or each.is_stale())


class StatefulTensor(Tensor):
    """The fields of a ShardedTensor, which is the only subclass."""

    # It never requires grad, and while a sum is pending it is never written.
    _local: Tensor = _GuardedBuffer()  # type: ignore[assignment]
    _guarded: Tensor
    _form: Form
    _aliases: AliasState | None = None
    _residual: DeferredResidual | None = None
    _has_base = False
    _origin: Origin | None = None
    _is_tied = False
    _stays_pending = False

    # Torch's protocol for traceable subclasses. Dynamo makes fake tensors and guards from it. It also makes
    # `Module.to` replace a parameter whole, where that would otherwise leave a stale dtype.

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Form, Layout | None]]:
        if self._residual is None:
            return ["_local"], (self._form, None)
        return ["_local", "_residual_rows"], (self._form, self._residual.layout)

    @property
    def _residual_rows(self) -> Tensor:
        return self._residual.rows  # type: ignore[union-attr]

    @classmethod
    def __tensor_unflatten__(cls: type[T], inner: dict[str, Tensor], state: tuple[Form, Layout | None], *_: Any) -> T:
        form, rows = state
        residual = None if rows is None else DeferredResidual(inner["_residual_rows"], rows)
        return restore_deferred_add(new_tensor(cls, inner["_local"], form), residual)


# For native dispatch, which finds these in a tensor's `__dict__`, and has twins of `new_tensor` and `view_of`.
FIELD_NAMES = {
    "local_field": "_local",
    "form_field": "_form",
    "residual_field": "_residual",
    "aliases_field": "_aliases",
    "has_base_field": "_has_base",
    "origin_field": "_origin",
}


def new_tensor(kind: type[T], local: Tensor, form: Form) -> T:
    tensor = make_wrapper(kind, form.shape, form.wrapper_strides, None, None, local.dtype, strided, local.device)
    forbid_data_ptr(tensor)  # it has no data of its own, and DLPack would hand out a null pointer
    tensor._local = local
    tensor._form = form
    return tensor


# Reading. These run for each operand of each op, and an attrgetter costs much less than a Python function.

local_of: Callable[[Any], Tensor] = attrgetter("_local")
form_of: Callable[[Any], Form] = attrgetter("_form")
deferred_residual_of: Callable[[Any], DeferredResidual | None] = attrgetter("_residual")
origin_of: Callable[[Any], Origin | None] = attrgetter("_origin")
contents_of: Callable[[Any], tuple[Tensor, Form, DeferredResidual | None]] = attrgetter("_local", "_form", "_residual")


def has_segments(value: Any) -> bool:
    return isinstance(value, StatefulTensor) and value._form.layout.segmented_dim is not None


def is_view(tensor: StatefulTensor) -> bool:
    return tensor._has_base


def is_snapshot(tensor: StatefulTensor) -> bool:
    return tensor._aliases is not None and bool(tensor._aliases.read_only)


def is_shared(tensor: StatefulTensor) -> bool:
    """Whether a view, a deferred add or the user may reach this tensor's buffer."""
    return tensor._aliases is not None


def has_views(tensor: StatefulTensor) -> bool:
    return tensor._aliases is not None and tensor._aliases.viewed


def share_memory(a: StatefulTensor, b: StatefulTensor) -> bool:
    """Whether they are one tensor, or views of one. All ranks get the same answer."""
    return a is b or (a._aliases is not None and a._aliases is getattr(b, "_aliases", None))


def value_form(tensor: StatefulTensor) -> Form:
    """The form that it has once any deferred add is finished."""
    form = tensor._form
    return contiguous_form(form.group, tensor._residual.layout) if tensor._residual else form


def following_form(tensor: Any) -> Callable[[], Form]:
    """Gives the tensor's form at any later time, without keeping its shard alive.

    `Module.to` refuses a parameter with a weak reference to it.
    """
    return partial(vars(tensor).setdefault("_latest_form", [tensor._form]).__getitem__, 0)


def _change_form(tensor: StatefulTensor, form: Form) -> None:
    tensor._form = form
    if "_latest_form" in vars(tensor):
        vars(tensor)["_latest_form"][0] = form


def loose_views(tensor: StatefulTensor) -> list[Any]:
    """The views of this tensor's buffer that autograd doesn't know as such."""
    aliases = tensor._aliases
    return [*_still_loose(aliases.views), *_still_loose(aliases.tied_views)] if aliases else []


def _still_loose(references: list[weakref.ref] | None) -> list[Any]:
    """Also drops the others from the list."""
    if not references:
        return []
    views = [view for reference in references if getattr(view := reference(), "_origin", None)]
    if len(views) < len(references):
        references[:] = map(weakref.ref, views)
    return views


def forget_origin(view: StatefulTensor) -> None:
    view._origin = None


def hand_origin_to(view: StatefulTensor, twin: StatefulTensor) -> None:
    """The two have swapped identities. If autograd has saved the twin's, it must go on noticing writes."""
    if compat.is_held_by_torch(twin) and not view._is_tied:
        aliases = _aliases_of(view)
        twin._origin, aliases.views = view._origin, _with_reference(aliases.views, twin)
    view._origin = None


def moved_local(tensor: StatefulTensor, layout: Layout, op: str, *, copy: bool = False) -> Tensor:
    """This rank's part of the tensor's value under `layout`. Without `copy`, it may alias the buffer."""
    if tensor._residual is not None:
        finish_add(tensor, op)
    elif tensor._form.layout.pending:
        note_use_of_sum(tensor)
    return reshard(tensor._form.group, tensor._local, tensor._form.layout, layout, op, copy=copy)


# Views and writes.


def view_of(base: T, local: Tensor, form: Form, remake: Remake | None) -> T:
    """A view of `base`, given the view of its buffer. Without `remake` it is like `.data`, which autograd ignores."""
    view = new_tensor(type(base), local, form)
    aliases = base._aliases or _aliases_of(base)
    if form.layout.pending:
        if not aliases.viewed:
            aliases.partial, aliases.members = base._local, [weakref.ref(base)]
        aliases.members = _with_reference(aliases.members, view)
    aliases.viewed = True
    view._aliases = aliases
    view._has_base = True
    if remake:
        view._origin = base, remake, torch.is_grad_enabled()
        if not torch.is_inference_mode_enabled():
            aliases.views = _with_reference(aliases.views, view)
    if aliases.sources:
        guard(view)
    return view


def placeholder(base: StatefulTensor, shape: tuple[int, ...]) -> Tensor:
    """The buffer of a view of which this rank holds nothing. It is an inference tensor just when the owner's is."""
    if base._local.is_inference() == torch.is_inference_mode_enabled():
        return base._local.new_zeros(shape)
    with torch.inference_mode(base._local.is_inference()):
        return base._local.new_zeros(shape)


def as_snapshot(tensor: T, bases: Iterable[Tensor], reason: str, *, is_view: bool = False) -> T:
    """Marks a new copy that stands in for a view. A write to it raises, and so does a read after one to a base."""
    _aliases_of(tensor).read_only = reason
    for base in bases:
        add_base(tensor, base)
    tensor._has_base = is_view
    guard(tensor)
    return tensor


def add_base(snapshot: StatefulTensor, base: Tensor) -> None:
    _aliases_of(snapshot).sources += _watches_on(base)


def _watches_on(base: Tensor) -> tuple[Watch, ...]:
    if not isinstance(base, StatefulTensor):
        (watch := Watch()).follow(base)
        return (watch,)
    aliases = _aliases_of(base)
    if aliases.read_only:
        return aliases.sources
    watch = (aliases.watch and aliases.watch()) or Watch(aliases)
    aliases.watch = weakref.ref(watch)
    if aliases.exposed:
        watch.follow(base._local)
    return (watch,)


def guard(snapshot: StatefulTensor) -> None:
    """For a snapshot or a view of one. From now on, each read of its buffer is checked."""
    if "_local" in vars(snapshot):
        snapshot._guarded = vars(snapshot).pop("_local")


def unguarded(tensor: T) -> T:
    """For an op that needs only the tensor's shape, dtype or device, which even a stale buffer has."""
    return new_tensor(type(tensor), tensor._guarded, tensor._form) if "_local" not in vars(tensor) else tensor


def has_snapshots(tensor: StatefulTensor) -> bool:
    """Whether any have been taken since its last write. They may have died since, on some ranks."""
    return tensor._aliases is not None and tensor._aliases.watch is not None


# Aliases that have got sources since their views were made, as when their base was resharded. Those have no guard yet.
_left_behind: weakref.WeakSet[AliasState] = weakref.WeakSet()


def _live_watch(aliases: AliasState) -> Watch | None:
    """For a buffer that is about to change."""
    watch = aliases.watch() if aliases.watch else None
    if watch and _left_behind:
        for each in _all_with_sources():
            guard(each)
        _left_behind.clear()
    return watch


def _all_with_sources() -> list[StatefulTensor]:
    """To list all views would slow each one down, and this search is rare."""
    tensors = (each for each in gc.get_objects() if issubclass(type(each), StatefulTensor))
    return [each for each in tensors if each._aliases and each._aliases.sources]


def before_write(tensor: StatefulTensor, op: str) -> None:
    """Raises if the tensor may not be written. Otherwise its buffer then holds its value, and may be changed."""
    if tensor._aliases and tensor._aliases.read_only:
        raise ShardingError(f"{op}: this tensor is a read-only snapshot, as {tensor._aliases.read_only}; .clone() it")
    if tensor._local.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("Inplace update to inference tensor outside InferenceMode is not allowed.")
    if tensor._form.layout.pending:
        _reduce_in_place(tensor, op)
    if not (aliases := tensor._aliases):
        increment_version([tensor])  # which autograd has saved
        return
    aliases.written = True
    recall_loans(tensor)
    if aliases.watch:
        if watch := _live_watch(aliases):
            watch.was_written = True
        aliases.watch = None
    views = _still_loose(aliases.views)
    increment_version([_root_of(tensor), *views])
    if len(views) > _FEW_VIEWS:  # or a write through each of them would take quadratic time
        aliases.views = [weakref.ref(view) for view in views if not tie_version(view)]
        for view in views:
            if view._is_tied:
                aliases.tied_views = _with_reference(aliases.tied_views, view)


def _root_of(view: StatefulTensor) -> StatefulTensor:
    """The first of its bases that autograd knows."""
    while view._origin and share_memory(view, view._origin[0]):
        view = view._origin[0]
    return view


def tie_version(view: StatefulTensor) -> bool:
    """Gives a loose view the version counter of its base, unless autograd has begun to use the view."""
    root = _root_of(view)
    if view._is_tied or root is view:
        return view._is_tied
    with compat.without_subclasses(), torch.inference_mode(False):
        if view.requires_grad or compat.is_held_by_torch(view) or any(map(Tensor.is_inference, (view, root))):
            return False
        twin = unobserved(Tensor.detach)(root)
        Tensor.data.__set__(twin, view)  # type: ignore[attr-defined]  # which keeps the twin's counter
        compat.swap_identities(view, twin)
    view._is_tied = True
    return True


def watch_for_writes(tensor: StatefulTensor) -> Callable[[], bool]:
    """For a new tensor. The function that this returns says whether an op has written to it since."""
    aliases = _aliases_of(tensor)
    return lambda: aliases.written


def was_written(tensor: StatefulTensor) -> bool:
    """By an op, since a compiler made this fake tensor."""
    with compat.without_subclasses():
        is_counted = not Tensor.is_inference(tensor) and compat.version(tensor) > 0
    return is_counted or (tensor._aliases is not None and tensor._aliases.written)


def recall_loans(tensor: StatefulTensor) -> None:
    """Gives each deferred add that reads this tensor's buffer a copy of its own, so that the buffer may change."""
    if tensor._aliases and tensor._aliases.borrowers:
        for reference in tensor._aliases.borrowers:
            if residual := reference():
                residual.rows = unobserved(Tensor.clone)(residual.rows)
        tensor._aliases.borrowers = None


def expose(tensor: StatefulTensor) -> None:
    """Notes that the user holds the buffer as a plain tensor, and so may change it at any time."""
    if tensor._aliases is None:
        tensor._aliases = AliasState()
    else:
        recall_loans(tensor)
        if watch := _live_watch(tensor._aliases):
            watch.follow(tensor._local)
    tensor._aliases.exposed = True


def can_expose(tensor: StatefulTensor) -> bool:
    """A snapshot must stay unwritten, and so must a pending buffer of our own, which deferred adds may read."""
    aliases = _aliases_of(tensor)
    return not aliases.read_only and (aliases.exposed or not tensor._form.layout.pending)


@unobserved
def move_in_place(tensor: StatefulTensor, layout: Layout, device: torch.device, op: str) -> None:
    """Gives the tensor a new buffer. It no longer shares that with its base or its views, so one side is a snapshot."""
    old = tensor._aliases
    is_left_behind = old and (old.read_only or (tensor._has_base and not isinstance(tensor, torch.nn.Parameter)))
    sources = _watches_on(tensor) if is_left_behind else ()
    if old and old.viewed and not layout.pending:
        _reduce_in_place(tensor, op)
    _replace_buffer(tensor, moved_local(tensor, layout, op, copy=True).to(device), layout)
    if old and is_left_behind:
        tensor._aliases = None
        as_snapshot(tensor, (), old.read_only or "it is a view that was resharded")
        _aliases_of(tensor).sources = sources
    elif old and old.viewed:
        old.read_only = "it is a view of a tensor that has since been resharded"
        old.watch, old.sources = None, _watches_on(tensor)
        _left_behind.add(old)
    tensor._has_base, tensor._origin = False, None


def take_over(tensor: StatefulTensor, copy: StatefulTensor) -> None:
    """Gives a tensor that shares its buffer with nothing the buffer, the layout and the views of a copy of it."""
    tensor._local, tensor._aliases = copy._local, copy._aliases
    _change_form(tensor, copy._form)
    for view in loose_views(copy):
        if view._origin[0] is copy:
            view._origin = tensor, *view._origin[1:]


# Assigning `.data`. The tensor leaves its old buffer to its earlier views, as in torch.


_new_copies: weakref.WeakSet[AliasState] = weakref.WeakSet()


def lift_needless_guards() -> None:
    """A read does that for a tensor whose source has gone. A compiler can't trace such a read, so it asks first."""
    if any(each.sources for each in _new_copies):
        for each in _all_with_sources():
            with suppress(ShardingError):  # its use will raise
                local_of(each)
    _new_copies.clear()


def share_buffer(tensor: StatefulTensor, value: StatefulTensor) -> None:
    """For a value that is no snapshot, and has no pending sum."""
    aliases = _aliases_of(value)
    _rebind(tensor, value._local, value._form, aliases)
    aliases.viewed = True


def take_copy(tensor: StatefulTensor, local: Tensor, form: Form, source: StatefulTensor | Watch) -> None:
    """After a write to either the tensor or the `source` of its new buffer, a read of the other raises."""
    aliases = AliasState()
    aliases.sources = (source,) if isinstance(source, Watch) else _watches_on(source)
    own = Watch(aliases)
    for other in filter(None, (watch.owner() for watch in aliases.sources)):
        aliases.watch = weakref.ref(own)
        other.sources = (*_unfinished(other.sources), own)
        _left_behind.add(other)
    _rebind(tensor, local, form, aliases)
    _new_copies.add(aliases)


def _rebind(tensor: StatefulTensor, local: Tensor, form: Form, aliases: AliasState) -> None:
    with compat.without_subclasses():
        with torch.inference_mode(Tensor.is_inference(tensor)):
            wrapper = new_tensor(type(tensor), local, form)
        Tensor.data.__set__(tensor, wrapper)  # type: ignore[attr-defined]  # autograd learns the shape and dtype
    vars(tensor).pop("_guarded", None)
    tensor._local, tensor._aliases, tensor._residual = local, aliases, None
    tensor._has_base, tensor._origin = False, None
    _change_form(tensor, form)
    if aliases.sources:
        guard(tensor)


# Pending sums and the deferred add.


def defer_add(pending: T, residual: Tensor, rows: Tensor, form: Form, target: Layout) -> T | None:
    """`pending + residual`, not yet computed. `rows` is this rank's part of `residual` under `target`.

    Either operand might be written before the sum is used, which is safe only if we see that write. So the result is
    None if the user holds the pending buffer, and the rows are copied if the user holds the residual's.
    """
    if pending._aliases and pending._aliases.exposed:
        return None
    total = new_tensor(type(pending), pending._local, form)
    if isinstance(residual, StatefulTensor) and not (lender := _aliases_of(residual)).exposed:
        total._residual = DeferredResidual(rows, target)
        lender.borrowers = _with_reference(lender.borrowers, total._residual)
    else:
        total._residual = DeferredResidual(rows.clone(), target)
    return total


def restore_deferred_add(tensor: T, residual: DeferredResidual | None) -> T:
    """For a new tensor that is rebuilt from the contents of another."""
    tensor._residual = residual
    return tensor


def finish_add(tensor: StatefulTensor, op: str) -> None:
    """If an add is deferred, reduces the pending sum and adds the residual."""
    if residual := tensor._residual:
        _add_residual(tensor, residual, op)


@unobserved
def _add_residual(tensor: StatefulTensor, residual: DeferredResidual, op: str) -> None:
    total = reshard(tensor._form.group, tensor._local, tensor._form.layout, residual.layout, op, copy=True)
    _replace_buffer(tensor, total.add_(residual.rows), residual.layout)


def keep_sum(pending: StatefulTensor, total: Tensor, layout: Layout) -> None:
    """Lets a pending sum keep the value that a norm has computed for it, so that it is not reduced a second time.

    One that has views, or whose buffer the user holds, must go on following that buffer, and stays as it is.
    """
    aliases = pending._aliases
    is_bound = aliases and (aliases.viewed or aliases.exposed or aliases.read_only)
    if pending._form.is_contiguous and not (is_bound or pending._stays_pending):
        _replace_buffer(pending, total, layout)


def note_use_of_sum(tensor: StatefulTensor) -> None:
    """For a pending sum. Checkpointing may repeat this use, and must then find the tensor as it is now."""
    if tensor._residual is None and compat.has_saved_tensors_hooks():
        tensor._stays_pending = True


@unobserved
def _reduce_in_place(tensor: StatefulTensor, op: str) -> None:
    """Reduces a pending sum, along with its base and that base's other views."""
    finish_add(tensor, op)
    group, layout = tensor._form.group, tensor._form.layout
    if not layout.pending:
        return
    aliases = _aliases_of(tensor)
    if aliases.viewed:
        base, members = aliases.partial, [reference() for reference in aliases.members or ()]
    else:
        base, members = tensor._local, [tensor]
    total = subgroup_of(group, layout.grid, layout.pending).group.reduce(base, op)
    if not base.is_contiguous():
        total = torch.empty_like(base).copy_(total)
    total = _as_writable_as(tensor, total)
    for member in members:
        if member is None or member._aliases is not aliases:  # one that was resharded has left
            continue
        old, form = member._local, member._form
        if form.layout.holds_elements(group.rank):  # other ranks have a placeholder, which is no view
            offset = old.storage_offset() - base.storage_offset()
            member._local = total.as_strided(old.shape, old.stride(), offset)
        _change_form(member, Form(form.group, form.layout.summed(), form.strides))
    aliases.partial = total
    aliases.members = None
    aliases.exposed = False


def _replace_buffer(tensor: StatefulTensor, local: Tensor, layout: Layout) -> None:
    """Moves to a new, contiguous buffer that holds the same value."""
    tensor._local = _as_writable_as(tensor, local)
    _change_form(tensor, contiguous_form(tensor._form.group, layout))
    watch = tensor._aliases and tensor._aliases.watch
    tensor._aliases = tensor._residual = None
    if watch:
        _aliases_of(tensor).watch = watch


def _as_writable_as(tensor: StatefulTensor, local: Tensor) -> Tensor:
    """Users don't see a change of buffer, so one in inference mode must not make the tensor unwritable outside it."""
    if local.is_inference() and not tensor._local.is_inference():
        with torch.inference_mode(False):
            return local.clone()
    return local


def _aliases_of(tensor: StatefulTensor) -> AliasState:
    if tensor._aliases is None:
        tensor._aliases = AliasState()
    return tensor._aliases


def _with_reference(references: list[weakref.ref] | None, new: Any) -> list[weakref.ref]:
    """Drops those that have died only now and then, so that this costs little for each."""
    references = references or []
    if len(references) >= 8 and len(references).bit_count() == 1:
        references = [each for each in references if each() is not None]
    references.append(weakref.ref(new))
    return references
