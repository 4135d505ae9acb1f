"""Tells at each call whether a block is still as it was in its trial, with no code of the user's inside it."""

import inspect
import sys
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any

from torch import nn

from sharded import compat, dynamo
from sharded.models.planning.structure import Pairing
from sharded.models.planning.trial import draws_nothing
from sharded.models.trust import Helpers, is_trusted, own_class
from sharded.nn.layers import ParallelLayer, ParallelLinear
from sharded.tensor.sharded_tensor import ShardedTensor

_LIBRARIES = "peft.", "sharded.", "torch.nn.", "transformers."
_global_hooks = cache(compat.global_hook_tables)
_code_of, _mode_of = attrgetter("__class__", "forward"), attrgetter("training")


class BlockWatch:
    """`layers` are the block's column and row layers."""

    def __init__(self, block: nn.Module, attention: nn.Module | None, pairing: Pairing, layers: list[Any]) -> None:
        self._block, self._attention, self._pairing, self._layers = block, attention, pairing, layers
        self._modules = list(block.modules())
        self.inner = self._modules[1:]
        self._hooks = [table for each in self.inner for table in compat.hook_tables(each)]
        self._wrapper_hooks: list[dict] = []
        self._layer_hooks = [table for each in layers for table in compat.hook_tables(each)]
        self._known_code, self._helpers = self._code(), Helpers({type(block), type(attention or block)})
        self._children = [compat.child_table(each) for each in self._modules]
        self._known_children = self._accepted_children = [dict(table) for table in self._children]
        others = (each for each in self._modules if not isinstance(each, ParallelLayer))
        self._whole_parameters = [table for table in map(compat.parameter_table, others) if table]
        self._tried_settings: list[tuple[str, Any]] = []  # the modes, probabilities and flags of the last trial
        self._draws_nothing = False

    def _code(self) -> list[Any]:
        kind = own_class(self._block)  # whose instance's `forward` is ours, or a wrapper round it
        return [kind, kind.forward, *map(_code_of, self.inner)]

    @dynamo.constant_in_graphs
    def is_as_in_trial(self) -> bool:
        if self._children != self._accepted_children and not self._has_only_new_wrappers():
            return False
        if self._code() != self._known_code or not self._helpers.are_unchanged():
            return False
        tables = self._hooks + self._wrapper_hooks + _global_hooks()
        if any(tables) and not all(is_trusted(hook) for table in tables for hook in table.values()):
            return False
        for table in self._whole_parameters:
            if ShardedTensor in map(type, table.values()):
                return False
        if self._attention is not None and not self._attends_privately():
            return False
        return not any(map(_mode_of, self._modules)) or self._trains_as_in_trial()

    @dynamo.constant_in_graphs
    def has_layer_hooks(self) -> bool:
        """Those that are trusted, as the debugger's are, must still be called."""
        return any(self._layer_hooks) or any(_global_hooks())

    def _has_only_new_wrappers(self) -> bool:
        """An edge shields one round the block's own layers. Any other could call those, so it must be a library's."""
        unshielded = []
        for table, known in zip(self._children, self._known_children, strict=True):
            if table.keys() != known.keys() or not all(_is_or_wraps(table[name], known[name]) for name in known):
                return False
            wrappers = (
                table[name] for name, old in known.items() if table[name] is not old and old not in self._layers
            )
            unshielded += [each for wrapper in wrappers for each in wrapper.modules()]
        if not all(type(each).__module__.startswith(_LIBRARIES) for each in unshielded):
            return False
        self._wrapper_hooks = [table for each in unshielded for table in compat.hook_tables(each)]
        self._accepted_children = [dict(table) for table in self._children]
        return True

    def attention_config(self) -> Any:
        return None if self._attention is None else vars(self._attention).get("config")

    def _attends_privately(self) -> bool:
        name = getattr(self.attention_config(), "_attn_implementation", None)
        registered = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS.get(name)
        return registered is None or not _is_users_function(registered)

    def _trains_as_in_trial(self) -> bool:
        """Dropout on local tensors would give each rank's heads the same mask. An adapter's gets no local tensor."""
        # A checkpoint inside the block would repeat its work later, when the block is no longer local.
        if any(each.training and vars(each).get("gradient_checkpointing") for each in self._modules):
            return False
        owners = [*self._modules, *(vars(each)["config"] for each in self._modules if "config" in vars(each))]
        settings = [item for each in owners for item in vars(each).items() if isinstance(item[1], bool | float)]
        if settings != self._tried_settings:
            self._draws_nothing, self._tried_settings = draws_nothing(self._as_it_was(), self._pairing), settings
        return self._draws_nothing

    def _as_it_was(self) -> nn.Module:
        """A shallow copy of the block's modules, without the wrappers that they have got since, and without ours."""
        copies: dict[Any, nn.Module] = {each: object.__new__(own_class(each)) for each in self._modules}
        for (module, twin), children in zip(copies.items(), self._known_children, strict=True):
            vars(twin).update(vars(module))
            vars(twin).pop("forward", None)
            vars(twin)["_modules"] = {name: copies.get(each) for name, each in children.items()}
        return copies[self._block]


def _is_or_wraps(module: Any, known: nn.Module | None) -> bool:
    """A wrapper gets no local tensor if it holds a split linear layer, a copy of that one, or one that is whole."""
    if module is known or not isinstance(module, nn.Module):
        return module is known
    if isinstance(known, ParallelLinear):
        alike = (each for each in module.modules() if isinstance(each, ParallelLinear))
        return any((each.in_features, each.out_features) == (known.in_features, known.out_features) for each in alike)
    is_held = isinstance(known, nn.Linear) and known in module.modules()
    return is_held and all(type(each) is nn.Parameter for each in module.parameters())


def is_users_cache(argument: Any) -> bool:
    """Its code may mix the heads, so it always holds ShardedTensors."""
    cache = getattr(argument, "self_attention_cache", argument)
    layer_kinds = getattr(cache, "layer_class_to_replicate", None), *map(type, getattr(cache, "layers", ()))
    return any(map(_has_users_update, {type(cache), *layer_kinds}))


@dynamo.constant_in_graphs
def _has_users_update(kind: Any) -> bool:
    return hasattr(kind, "update") and _is_users_function(kind.update)


@lru_cache(maxsize=64)
def _is_users_function(function: Any) -> bool:
    return not is_trusted(inspect.unwrap(getattr(function, "func", function)))
