"""Leads from a state dict back to its modules, whose loads the ranks must compare before it is stored."""

import weakref
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sharded import compat
from sharded.tensor.sharded_tensor import ENTRY_NAME, ShardedTensor

_owners = WeakIdKeyDictionary()


def watch(module: nn.Module) -> None:
    if remember_owner not in compat.state_dict_hooks(module):
        module.register_state_dict_post_hook(remember_owner)


def watch_if_split(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    """Torch calls this whenever any module is given a parameter or a buffer."""
    if isinstance(tensor, ShardedTensor):
        watch(module)


def remember_owner(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """The module's entries are the last so far. An outer module's hook runs later, so that one is their owner."""
    for name in takewhile(lambda name: name.startswith(prefix), reversed(state)):
        tensor = state[name]
        if isinstance(tensor, Tensor) and not isinstance(tensor, nn.Parameter):  # torch can't swap one with a weakref
            _owners[tensor] = weakref.ref(module)
            if isinstance(tensor, ShardedTensor):
                vars(tensor)[ENTRY_NAME] = name
                vars(tensor)["_owner"] = module  # or one rank might collect a dropped model sooner than another


def owners_of(tensors: Iterable[Tensor]) -> list[nn.Module]:
    modules = (_owners[each]() for each in tensors if each in _owners)
    return list(dict.fromkeys(each for each in modules if each is not None))
