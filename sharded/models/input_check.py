"""Has the ranks compare what a parallel model is called with, and its whole weights, in eager code and in a graph."""

import inspect
import itertools
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from sharded import dynamo
from sharded.comm import Group
from sharded.fx.library import define_check, group_named
from sharded.models.decoding.joint import generation_of
from sharded.models.inputs import Inputs, check_inputs, named_inputs
from sharded.models.trust import is_trusted
from sharded.nn.load_notes import compare_loads
from sharded.nn.whole_tensors import WholeTensors
from sharded.tensor.traced import is_dense

# A graph can't hold an object, so it names its model by a key.
_checks: "WeakValueDictionary[int, InputCheck]" = WeakValueDictionary()
_keys, _NO_MODEL = itertools.count(), -1
_COLLECTIVES = (
    "the list of collectives (compile on all ranks, and let hooks and other code do the same on each, even where they "
    "only print)"
)


class InputCheck:
    def __init__(self, model: nn.Module, group: Group) -> None:
        self._group, self._op = group, type(model).__name__
        parameters = inspect.signature(type(model).forward).parameters.values()
        self._names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][1:]
        if not self._names and hasattr(model, "main_input_name"):  # a wrapper, such as PEFT's, takes `*args`
            self._names = [str(model.main_input_name)]
        # In transformers, flags such as `output_hidden_states` decide which collectives run.
        self._is_transformers = is_trusted(type(model))
        self.model, self._whole = model, WholeTensors(model)
        self._take_key()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._take_key()

    def _take_key(self) -> None:
        self._key = next(_keys)
        _checks[self._key] = self

    def _named(self, args: tuple, kwargs: dict[str, Any], with_caches: bool) -> Inputs:
        names = self._names + [f"argument {index + 1}" for index in range(len(self._names), len(args))]
        given = dict(zip(names, args, strict=False)) | kwargs
        in_order = [name for name in names if name in given] + sorted(name for name in given if name not in names)
        return named_inputs([(name, given[name]) for name in in_order], self._is_transformers, with_caches)

    def compare(self, args: tuple, kwargs: dict[str, Any]) -> None:
        self.note_weights()
        check_inputs(self._group, self._op, self._named(args, kwargs, with_caches=True))

    def compare_in_graph(self, args: tuple, kwargs: dict[str, Any]) -> None:
        inputs = self._named(args, kwargs, with_caches=False)
        tensors = {name: each.detach() for name, each in inputs.items() if is_dense(each)}
        # An exported program has its own weights, and may run in another process.
        model_key = _NO_MODEL if dynamo.is_exporting() else self._key
        lines = "\n".join([*tensors, inputs.get("adapter_names", "")])
        _check_op(list(tensors.values()), lines, self._op, self._group.name, self._is_transformers, model_key)

    def note_weights(self) -> None:
        if not generation_of(self.model):  # which has compared them at its start
            self._group.ledger.note(self._op, self._whole.by_name())


def group_round(module: nn.Module) -> Group | None:
    """That of a split model which holds this module."""
    return next((each._group for each in list(_checks.values()) if module in each.model.modules()), None)


def _check_in_graph(
    tensors: list[Tensor], names: str, op: str, group_name: str, with_floats: bool, key: int, collectives: str = ""
) -> None:
    """`names` has a line for each tensor, and then one for PEFT's adapters. Stored programs pass `with_floats`."""
    if key != _NO_MODEL:
        compare_loads(_checks[key].model)
        _checks[key].note_weights()
    lines = names.split("\n")
    texts = {"adapter_names": "".join(lines[len(tensors) :]), _COLLECTIVES: collectives}
    inputs: Inputs = dict(zip(lines, tensors, strict=False)) | {name: each for name, each in texts.items() if each}
    check_inputs(group_named(group_name), op, inputs)


_check_op = define_check(
    "_check_inputs",
    'Tensor[] tensors, str names, str op, str group_name, bool with_floats, SymInt key, str collectives=""',
    _check_in_graph,
)
