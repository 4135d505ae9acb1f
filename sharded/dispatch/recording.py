"""Runs a call that autograd must see. It takes one of two ways.

By default, torch's own op runs on the wrappers, and `aten.py` serves the ops that it and its backward are made of.
Views, writes and saved tensors are then torch's own. But torch would flatten the batch dims of a product, which moves
data, and some backward ops have no rule. So a signature can ask for a region instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from sharded import compat
from sharded.dispatch.call import Call, Step
from sharded.errors import not_exportable
from sharded.layout.signatures import OpSignature, Solution
from sharded.tensor.autograd import expect_gradient
from sharded.tensor.form import Form
from sharded.tensor.linking import link_all_views
from sharded.tensor.regions import Need, Results, enter, leave
from sharded.tensor.sharded_tensor import ShardedTensor, wrap_result


def through_torch(
    func: Callable[..., Any], args: tuple, kwargs: dict[str, Any], values: Sequence[Any], target: Any
) -> Any:
    """`values` are all arguments, with lists spread out. `target` is the one that is written, if any."""
    if compat.is_exporting():
        raise not_exportable(func.__name__)
    if isinstance(target, Tensor) and not isinstance(target, ShardedTensor):
        args, kwargs = compat.tree_map_only(ShardedTensor, ShardedTensor.full_tensor, (args, kwargs))
        return func(*args, **kwargs)
    if target is not None:
        link_all_views(target)
    for value in values:
        if isinstance(value, Tensor) and not isinstance(value, ShardedTensor):
            expect_gradient(value)
    with compat.without_subclasses():
        result = func(*args, **kwargs)
        if target is not None and (base := compat.base_of(target)) is not None:
            expect_gradient(base)  # autograd takes the same view of the base's gradient, and writes it
    return result


def in_terms_of_other_ops(step: Any) -> Step:
    """Marks a step that autograd can follow as it is."""
    step.recorded = step
    return step


def needs_of(
    operands: dict[str, Tensor], solution: Solution, rank: int, added: Sequence[str] = (), factors: Sequence[str] = ()
) -> list[Need]:
    """Work is split along each axis that splits an operand. The `added` ones are added to a pending sum once."""
    used = {axis for layout in solution.inputs.values() for axis in layout.axes_of(layout.split_dims)}
    needs = []
    for name, tensor in operands.items():
        layout, once = solution.inputs[name], solution.summed_axes if name in added else ()
        summed_over = tuple(axis for axis in layout.replica_axes if axis in used and axis not in once)
        needs.append(Need(tensor, layout, summed_over, layout.grid.position(rank, once) > 0, name in factors))
    return needs


def region_step(call: Call, signature: OpSignature, solution: Solution, run: Step, form: Form) -> Step:
    """For an op with one result, which `run` computes from the shards."""
    group, op, added = call.group, call.op, signature.added.split()
    slots = {name: call.slot(name) for name in call.operands}
    factors, saved = signature.factors.split(), signature.saved.split()

    def build(part: Tensor) -> list[Tensor]:
        return [wrap_result(form.arrange(part), form)]

    def step(values: Sequence[Any]) -> Tensor:
        operands, shards = {name: values[slot] for name, slot in slots.items()}, list(values)
        needs = needs_of(operands, solution, group.rank, added, factors if len(factors) > 1 else ())
        token, parts = enter(group, op, needs)
        for slot, part in zip(slots.values(), parts, strict=True):
            shards[slot] = part
        read = [name for name in factors if any(operands[other].requires_grad for other in factors if other != name)]
        kept = [tensor for name, tensor in operands.items() if name in read or name in saved]
        return leave(group, op, token, Results([run(shards)], [form.layout], build, kept, "result" in saved))[0]

    return step
