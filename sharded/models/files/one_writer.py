"""Lets code that saves a plain model save a split one. Rank 0 runs it, and fetches each piece as that is written."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sharded import compat
from sharded.comm import Group
from sharded.models.files.fetching import Fetch, run_on_first_rank
from sharded.models.files.lazy import LazyTensor, lazy, lazy_view
from sharded.models.files.patch_points import PatchPoint, lazy_mode
from sharded.models.files.weight_files import spilled, write_file
from sharded.models.quantised.unread import UnreadWeight
from sharded.models.trust import is_diffusers_model, is_transformers_model
from sharded.nn import packed_cuts
from sharded.nn.load_notes import compare_before_saving
from sharded.nn.packed import PackedWeight, refuse, stored_parts
from sharded.nn.weights import digest_of_tensors, group_of_model
from sharded.ops.saving_shards import save_or_keep_file
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import form_of, local_of

is_writing = ContextVar("is_writing", default=False)
_stand_ins: ContextVar[dict[tuple, Any]] = ContextVar("stand_ins")
WRITE_FILE, SHOULD_SAVE = PatchPoint(), PatchPoint()


def write_on_first_rank(
    group: Group, op: str, owners: Sequence[Any], write: Callable[[Any], object], given: Any = None
) -> None:
    """Every rank calls this, and raises if `write(given)` does. `write` may save the split tensors in `given`, and in
    the state dicts of the `owners`. If those span more ranks than `group`, all of these take part."""
    if is_writing.get():  # one saving function has called another
        write(given)
        return
    for owner in filter(group_of_model, owners):
        compare_before_saving(owner, op)
    split = group.run_and_agree(op, lambda: _split_tensors([[each.state_dict() for each in owners], given]))

    def work(fetch: Fetch) -> None:
        with lazy_mode(), torch.no_grad():
            stand_ins = {_identity(t): lazy(t.shape, t.dtype, partial(fetch, i)) for i, t in enumerate(split)}
            with _writing(owners, stand_ins):
                write(_made_lazy(given, stand_ins))

    widest = max([group, *(form_of(each).group for each in split)], key=lambda each: each.size)
    run_on_first_rank(widest, op, split, work)


def _split_tensors(state: Any) -> tuple[list[Tensor], dict[str, Any]]:
    parts = [part for path, each in compat.tree_items(state) for part in stored_parts(path, each)]
    split = [(path, each.detach()) for path, each in parts if isinstance(each, ShardedTensor)]
    if empty := [path for path, each in split if each.is_meta]:
        raise ValueError(f"{empty[0]} is on the meta device, so it has no values to save")
    return [each for _, each in split], {"state dict": digest_of_tensors(split)}


def _identity(tensor: Tensor) -> tuple:
    """Equal for tied weights."""
    local = local_of(tensor) if isinstance(tensor, ShardedTensor) else tensor
    return compat.storage_id(local), local.storage_offset(), local.stride(), tensor.shape, tensor.dtype


def _made_lazy(state: Any, stand_ins: dict[tuple, Any]) -> Any:
    def stand_in(value: Tensor) -> Tensor:
        if type(value) is PackedWeight:
            return UnreadWeight(packed_cuts.mapped(value.packed, stand_in), value.packing._replace(form=None))
        if isinstance(value, ShardedTensor):
            return stand_ins[_identity(value)]
        if type(value) in (Tensor, nn.Parameter):  # so that transformers' conversions don't copy these either
            return stand_ins.setdefault(_identity(value), lazy_view(value))
        return value

    return compat.tree_map_only(Tensor, stand_in, state)


@contextmanager
def _writing(owners: Sequence[Any], stand_ins: dict[tuple, Any]) -> Iterator[None]:
    """In this thread, modules' state dicts hold lazy tensors, which the patched writers take in pieces.

    Any other library fetches whole the tensors that it writes, such as an adapter's.
    """

    def make_lazy(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        if is_writing.get() and not prefix:
            state.update(_made_lazy(state, stand_ins))

    models = [each for each in owners if isinstance(each, nn.Module)]
    inner = [
        each for model in models for each in model.modules() if is_transformers_model(each) or is_diffusers_model(each)
    ]
    with ExitStack() as stack:
        stack.callback(is_writing.reset, is_writing.set(True))
        stack.callback(_stand_ins.reset, _stand_ins.set(stand_ins))
        for module in {*models, *inner}:
            stack.enter_context(module.register_state_dict_post_hook(make_lazy))
        stack.enter_context(SHOULD_SAVE.through(lambda original, model, is_main_process: bool(is_main_process)))
        stack.enter_context(WRITE_FILE.through(write_weights))
        yield


def write_weights(original: Any, tensors: dict[str, Tensor], filename: str, metadata: Any = None) -> None:
    if any(isinstance(each, PackedWeight) for each in tensors.values()):
        refuse("saving it in this way")
    write_file(tensors, Path(filename), metadata)


def save_pickle(original: Callable[..., Any], /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.save` needs all tensors at once. Lazy ones wait on the disk, so that they needn't fit in memory."""
    if is_writing.get() and isinstance(f, str | os.PathLike):
        known = _stand_ins.get()
        lazy_obj = compat.tree_map_only(ShardedTensor, lambda each: known.get(_identity(each), each), obj)
        if lazies := {each for each in compat.tree_leaves(lazy_obj) if isinstance(each, LazyTensor)}:
            obj = compat.tree_map_only(LazyTensor, spilled(lazies, Path(f).parent).__getitem__, lazy_obj)
    return save_or_keep_file(original, obj, f, *args, **kwargs)
