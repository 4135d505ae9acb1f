"""Hooks on saved tensors, such as `save_on_cpu`, get this rank's shard. What they give back is split as it was.

A hook that copied a ShardedTensor into a buffer of its own would gather it, and give back a plain tensor.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded.errors import ShapeError
from sharded.kernels.modes import unobserved
from sharded.tensor.form import Form, dense_strides, dim_order
from sharded.tensor.sharded_tensor import ShardedTensor, wrap
from sharded.tensor.state import finish_add, form_of, local_of


class _PackedShard(NamedTuple):
    packed: Any
    form: Form
    shape: torch.Size


def _pack(hook: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    if type(tensor) is not ShardedTensor:
        return hook(tensor)
    finish_add(tensor, "save_for_backward")
    local, form = local_of(tensor), form_of(tensor)
    dense = Form(form.group, form.layout, dense_strides(form.shape, dim_order(form.strides)))
    return _PackedShard(hook(local.detach()), dense, local.shape)


def _unpack(hook: Callable[[Any], Tensor], saved: Any) -> Tensor:
    if type(saved) is not _PackedShard:
        return hook(saved)
    local = hook(saved.packed)
    if local.shape != saved.shape:
        raise ShapeError(f"a hook has packed a shard of shape {list(saved.shape)}, but unpacked {list(local.shape)}")
    return wrap(unobserved(saved.form.arrange)(local.detach()), saved.form)


def enter_hooks(enter: Callable[[Any], Any], hooks: Any) -> Any:
    """Wraps `saved_tensors_hooks.__enter__`."""
    pack, unpack = hooks.pack_hook, hooks.unpack_hook
    # Checkpointing stores no tensor, and compilers look for hooks that are graphs.
    if type(hooks).__module__ == "torch.utils.checkpoint" or isinstance(pack, torch.fx.GraphModule):
        return enter(hooks)
    hooks.pack_hook, hooks.unpack_hook = partial(_pack, pack), partial(_unpack, unpack)
    try:
        return enter(hooks)
    finally:
        hooks.pack_hook, hooks.unpack_hook = pack, unpack
