"""Hands hooks for saved tensors, such as those of `save_on_cpu`, this rank's shard of a ShardedTensor.

A hook that copied the whole tensor would gather it, and give back a plain one. Activation checkpointing would then
repeat the forward pass on that, with other ops than the first time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

from sharded.tensor.autograd import BACKWARD
from sharded.tensor.form import Form
from sharded.tensor.sharded_tensor import ShardedTensor, wrap
from sharded.tensor.state import finish_add, form_of, local_of


class _PackedShard(NamedTuple):
    packed: Any
    form: Form


def enter_hooks(enter: Callable[[Any], None], hooks: saved_tensors_hooks) -> None:
    """Torch's other hooks copy nothing, and its compiler must find hooks that are graphs as they are."""
    is_torchs = type(hooks) is not saved_tensors_hooks and type(hooks).__module__.startswith("torch.")
    if isinstance(hooks, save_on_cpu) or not (is_torchs or isinstance(hooks.pack_hook, nn.Module)):
        hooks = saved_tensors_hooks(partial(_pack, hooks.pack_hook), partial(_unpack, hooks.unpack_hook))
    enter(hooks)


def _pack(pack: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    if not isinstance(tensor, ShardedTensor):
        return pack(tensor)
    finish_add(tensor, BACKWARD)
    return _PackedShard(pack(local_of(tensor)), form_of(tensor))


def _unpack(unpack: Callable[[Any], Tensor], packed: Any) -> Tensor:
    if type(packed) is not _PackedShard:
        return unpack(packed)
    return wrap(packed.form.arrange(unpack(packed.packed)), packed.form)
