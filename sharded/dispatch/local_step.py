"""The commonest steps, in which nothing moves. Each carries a recipe, from which native code can run it too."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sharded.dispatch.call import Call, Step
from sharded.tensor.form import Form
from sharded.tensor.sharded_tensor import wrap
from sharded.tensor.state import Remake, local_of, view_of


class Recipe(NamedTuple):
    """A step as data, for csrc/dispatch.cpp: call `func` on this rank's shards, and wrap its one result."""

    func: Callable[..., Tensor]
    form: Form  # of the result, which is made contiguous unless it is a view
    slots: Sequence[int]  # the values of the call that `func` gets
    constants: tuple = ()  # further positional arguments
    keywords: Sequence[str] = ()  # the last slots are passed under these names
    remake: Remake | None = None  # if the result is a view of the first slot's tensor


def recipe_of(step: Step) -> Recipe | None:
    return getattr(step, "recipe", None)


def _with_recipe(step: Any, recipe: Recipe) -> Step:
    step.recipe = recipe
    return step


def local_step(call: Call, form: Form, func: Callable[..., Tensor]) -> Step:
    """The step that passes the call's own arguments to `func`, with shards in place of ShardedTensors."""
    sharded = [call.slot(name) for name, operand in call.operands.items() if operand.sharded]
    with_keywords = call.bind(func) if call.keywords else None

    def step(values: Sequence[Any]) -> Tensor:
        shards = [*values]
        for slot in sharded:
            shards[slot] = local_of(shards[slot])
        local = with_keywords(shards) if with_keywords else func(*shards)
        return wrap(local.contiguous(), form)

    def binary_step(values: Sequence[Any]) -> Tensor:
        return wrap(func(local_of(values[0]), local_of(values[1])).contiguous(), form)

    is_binary = sharded == [0, 1] and call.positional == len(call.values) == 2
    recipe = Recipe(func, form, range(len(call.values)), keywords=call.keywords)
    return _with_recipe(binary_step if is_binary else step, recipe)


def direct_step(slots: Sequence[int], form: Form, func: Callable[..., Tensor], *constants: Any) -> Step:
    """The step whose result is `func(the shard in the first slot, *the plain values in the others, *constants)`."""
    first, *others = slots

    def step(values: Sequence[Any]) -> Tensor:
        local = func(local_of(values[first]), *[values[slot] for slot in others], *constants)
        return wrap(local.contiguous(), form)

    return _with_recipe(step, Recipe(func, form, slots, constants))


def view_step(slot: int, form: Form, remake: Remake, func: Callable[..., Tensor], *constants: Any) -> Step:
    """The step that views the tensor in `slot`, as `func(its shard, *constants)`."""

    def step(values: Sequence[Any]) -> Tensor:
        return view_of(values[slot], func(local_of(values[slot]), *constants), form, remake)

    if form.layout.pending:  # its base must keep track of it, which native code doesn't do
        return step
    return _with_recipe(step, Recipe(func, form, [slot], constants, remake=remake))
