"""The hook that has the ranks compare what a parallel model is called with, in eager code and in a graph."""

import inspect
import itertools
from collections.abc import Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from sharded import compat, dynamo
from sharded.comm import Group
from sharded.fx.library import define_check, group_named
from sharded.kernels.modes import recorder
from sharded.models.decoding.joint import generation_of
from sharded.models.inputs import Inputs, check_inputs, mark_caches, named_inputs
from sharded.models.trust import is_trusted
from sharded.nn.load_notes import compare_loads
from sharded.nn.whole_tensors import WholeTensors
from sharded.tensor.autograd import note_gradient
from sharded.tensor.traced import is_dense

callers: ContextVar[tuple[tuple[nn.Module, Group], ...]] = ContextVar("callers", default=())

# A graph can't hold an object, so it names its model by a key.
_checks: "WeakValueDictionary[int, InputCheck]" = WeakValueDictionary()
_keys, _NO_MODEL = itertools.count(), -1
_COLLECTIVES = (
    "the list of collectives (compile on all ranks, and let hooks and other code do the same on each, even where they "
    "only print)"
)


class InputCheck:
    """A pre-hook, so that it becomes part of a compiled graph."""

    runs_last = True  # a user's hook may change the inputs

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

    @dynamo.constant_in_graphs
    def move_to_end(self) -> bool:
        compat.order_pre_hooks(self.model)
        return True

    @dynamo.constant_in_graphs
    def _note_trace(self) -> bool:
        self._is_traced = True
        return True

    @dynamo.constant_in_graphs
    def was_just_traced(self) -> bool:
        """Whether it has become part of a graph since this was last asked. A direct call of `forward` skips hooks."""
        return bool(vars(self).pop("_is_traced", False))

    def __call__(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and (self._is_checked_by_caller() or recorder()):
            return
        names = self._names + [f"argument {index + 1}" for index in range(len(self._names), len(args))]
        given = dict(zip(names, args, strict=False)) | kwargs
        in_order = [name for name in names if name in given] + sorted(name for name in given if name not in names)
        inputs = named_inputs([(name, given[name]) for name in in_order], self._is_transformers)
        if not torch.compiler.is_compiling():
            self.note_weights()
            check_inputs(self._group, self._op, inputs)
            return
        self._note_trace()
        tensors = {name: each.detach() for name, each in inputs.items() if is_dense(each)}
        # An exported program has its own weights, and may run in another process.
        model_key = _NO_MODEL if dynamo.is_exporting() else self._key
        lines = "\n".join([*tensors, inputs.get("adapter_names", "")])
        _check_op(list(tensors.values()), lines, self._op, self._group.name, self._is_transformers, model_key)

    def note_weights(self) -> None:
        if not generation_of(self.model):  # which has compared them at its start
            self._group.ledger.note(self._op, self._whole.by_name())

    def after_call(self, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        """Prepares the check of the caches at their next call, and that of the gradients which come back."""
        outputs = dict(output) if isinstance(output, Mapping) else {"the output": output}
        unpacked = output if isinstance(output, tuple) else ()
        mark_caches([*args, *kwargs.values(), *outputs.values(), *unpacked], self._group)
        if torch.is_grad_enabled() and not self._is_checked_by_caller():
            for name, tensor in named_inputs(outputs.items()).items():
                if is_dense(tensor) and tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(partial(self._note_gradient, name, tensor.output_nr))

    def _note_gradient(self, name: str, index: int, gradients: tuple) -> None:
        note_gradient(self._group, gradients[index], f"the gradient of {name} of {self._op}")

    def _is_checked_by_caller(self) -> bool:
        """Transformers' code passes equal inputs on to the base model. A user's code might sample in between."""
        if len(callers.get()) < 2:
            return False
        caller, group = callers.get()[-2]
        return group is self._group and is_trusted(inspect.unwrap(type(caller).forward))


def _check_in_graph(
    tensors: list[Tensor], names: str, op: str, group_name: str, with_floats: bool, key: int, collectives: str = ""
) -> None:
    """`names` has a line for each tensor, and then one for PEFT's adapters. Stored programs pass `with_floats`."""
    if key != _NO_MODEL:
        compare_loads(_checks[key].model)  # its own hook leaves nothing in a graph
        _checks[key].note_weights()
    lines = names.split("\n")
    inputs: Inputs = dict(zip(lines, tensors, strict=False)) | {"adapter_names": "".join(lines[len(tensors) :])}
    check_inputs(group_named(group_name), op, inputs | {_COLLECTIVES: collectives or None})


_check_op = define_check(
    "_check_inputs",
    'Tensor[] tensors, str names, str op, str group_name, bool with_floats, SymInt key, str collectives=""',
    _check_in_graph,
)
