"""The hook that has the ranks compare what a parallel model is called with, in eager code and in a graph."""

import inspect
import itertools
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from sharded import compat, dynamo
from sharded.comm import Group
from sharded.fx.library import define_check, group_named
from sharded.models import families
from sharded.models.inputs import COLLECTIVES, Inputs, check_floats, check_inputs, named_inputs
from sharded.models.trust import is_trusted
from sharded.nn.load_notes import compare_loads
from sharded.tensor.traced import is_dense

callers: ContextVar[tuple[tuple[nn.Module, Group], ...]] = ContextVar("callers", default=())

# A graph can't hold an object, so it names its model by a key.
_checks: "WeakValueDictionary[int, InputCheck]" = WeakValueDictionary()
_keys, _NO_MODEL = itertools.count(), -1


class InputCheck:
    """A pre-hook, so that it becomes part of a compiled graph."""

    runs_last = True  # a user's hook may change the inputs

    def __init__(self, model: nn.Module, group: Group) -> None:
        self._group, self._op = group, type(model).__name__
        parameters = inspect.signature(type(model).forward).parameters.values()
        self._names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][1:]
        if not self._names and hasattr(model, "main_input_name"):  # a wrapper, such as PEFT's, takes `*args`
            self._names = [str(model.main_input_name)]
        # In transformers, flags such as `output_hidden_states` decide which collectives run, and a float is never a
        # rank's own shard.
        self._is_transformers = is_trusted(type(model))
        self.model = model
        self._take_key()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._take_key()

    def _take_key(self) -> None:
        self._key = next(_keys)
        _checks[self._key] = self

    @dynamo.constant_in_graphs
    def move_to_end(self) -> bool:
        compat.order_pre_hooks(self.model)
        return True

    def __call__(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and self._is_checked_by_caller():
            return
        names = self._names + [f"argument {index + 1}" for index in range(len(self._names), len(args))]
        given = dict(zip(names, args, strict=False)) | kwargs
        in_order = [name for name in names if name in given] + sorted(name for name in given if name not in names)
        inputs = named_inputs([(name, given[name]) for name in in_order], self._is_transformers)
        if not torch.compiler.is_compiling():
            _check(self._group, self._op, inputs, self._is_transformers, in_graph=False)
            return
        tensors = {name: each.detach() for name, each in inputs.items() if is_dense(each)}
        # An exported program has its own weights, and may run in another process.
        model_key = _NO_MODEL if dynamo.is_exporting() else self._key
        _check_op(
            list(tensors.values()), "\n".join(tensors), self._op, self._group.name, self._is_transformers, model_key
        )

    def _is_checked_by_caller(self) -> bool:
        """Transformers' code passes equal inputs on to the base model. A user's code might sample in between."""
        if len(callers.get()) < 2:
            return False
        caller, group = callers.get()[-2]
        return group is self._group and is_trusted(inspect.unwrap(type(caller).forward))


def _check(group: Group, op: str, inputs: Inputs, with_floats: bool, in_graph: bool) -> None:
    check_inputs(group, op, inputs, in_graph)
    if with_floats:
        prompts = {name: each for name, each in inputs.items() if name.startswith(families.FLOAT_PROMPTS)}
        check_floats(group, op, prompts, may_wait=False)


def _check_in_graph(
    tensors: list[Tensor], names: str, op: str, group_name: str, with_floats: bool, key: int, collectives: str = ""
) -> None:
    if key != _NO_MODEL:
        compare_loads(_checks[key].model)  # its own hook leaves nothing in a graph
    inputs: Inputs = dict(zip(names.split("\n"), tensors, strict=False))
    if collectives:
        inputs[COLLECTIVES] = collectives
    _check(group_named(group_name), op, inputs, with_floats, in_graph=True)


_check_op = define_check(
    "_check_inputs",
    'Tensor[] tensors, str names, str op, str group_name, bool with_floats, SymInt key, str collectives=""',
    _check_in_graph,
)
