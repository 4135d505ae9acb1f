"""Runs a call that autograd must see. It takes one of two ways.

By default, torch's own op runs on the wrappers, and `aten.py` serves the ops that it and its backward are made of.
Views, writes and saved tensors are then torch's own. But torch would flatten the batch dims of a product, which moves
data, and some backward ops have no rule. So a signature can ask for a region instead.
"""

from collections.abc import Callable, Container, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_exporting

from sharded import compat
from sharded.dispatch.call import Call, StandIn, Step
from sharded.errors import not_exportable
from sharded.kernels.modes import unobserved
from sharded.layout.signatures import OpSignature, Solution
from sharded.tensor.autograd import expect_gradient
from sharded.tensor.form import Form
from sharded.tensor.linking import link_all_views
from sharded.tensor.regions import RegionInput, Results, enter, leave
from sharded.tensor.sharded_tensor import ShardedTensor, wrap_result
from sharded.tensor.state import form_of, note_use_of_sum
from sharded.tensor.user_functions import note_split_results


def through_torch(
    func: Callable[..., Any], args: tuple, kwargs: dict[str, Any], values: Sequence[Any], target: Any
) -> Any:
    """`values` are all arguments, with lists spread out. `target` is the one that is written, if any."""
    if is_exporting():
        raise not_exportable(func.__name__)
    if isinstance(target, Tensor) and not isinstance(target, ShardedTensor):
        args, kwargs = compat.tree_map_only(ShardedTensor, ShardedTensor.full_tensor, (args, kwargs))
        return func(*args, **kwargs)
    if target is not None:
        link_all_views(target)
    for value in values:
        if isinstance(value, ShardedTensor):
            if form_of(value).layout.pending:
                note_use_of_sum(value)
        elif isinstance(value, Tensor):
            expect_gradient(value)
    with compat.without_subclasses():
        result = func(*args, **kwargs)
        note_split_results(result)
        if target is not None and (base := compat.base_of(target)) is not None:
            expect_gradient(base)  # autograd takes the same view of the base's gradient, and writes it
    return result


def in_terms_of_other_ops(step: Any) -> Step:
    """Marks a step that autograd can follow as it is."""
    step.recorded = step
    return step


def needs_of(
    operands: dict[str, Any], solution: Solution, rank: int, added: Sequence[str] = (), factors: Sequence[str] = ()
) -> list[RegionInput]:
    """Work is split along each axis that splits an operand. The `added` ones are added to a pending sum once."""
    used = {axis for layout in solution.inputs.values() for axis in layout.axes_of(layout.split_dims)}
    needs = []
    for name, tensor in operands.items():
        layout, once = solution.inputs[name], solution.summed_axes if name in added else ()
        summed_over = tuple(axis for axis in layout.replica_axes if axis in used and axis not in once)
        needs.append(RegionInput(tensor, layout, summed_over, layout.grid.position(rank, once) > 0, name in factors))
    return needs


class _Record(NamedTuple):
    """What the backward pass of an op needs, given which operands need gradients."""

    saved: Sequence[str]  # the operands that it reads
    saved_results: Sequence[int]
    constant: Container[int] = ()  # the results that have no gradient


def _declared_record(signature: OpSignature, wanted: Sequence[str]) -> _Record:
    factors = signature.factors.split()
    read = [name for name in factors if any(other in wanted for other in factors if other != name)]
    return _Record(read + signature.saved.split(), [0] if "result" in signature.saved.split() else [])


@unobserved
def _rehearsed_record(call: Call, stand_in: StandIn, wanted: Sequence[str]) -> _Record:
    kept: list[Tensor] = []
    with saved_tensors_hooks(lambda tensor: kept.append(tensor.detach()), lambda _: kept[0]):
        result, arguments = call.rehearse(lambda name, each: stand_in(name, each).requires_grad_(name in wanted))
    results = result if isinstance(result, tuple) else [result]

    def is_kept(tensor: Tensor) -> bool:
        return any(compat.is_alias(tensor, each) for each in kept)

    return _Record(
        [name for name in call.operands if is_kept(arguments[name])],
        [at for at, each in enumerate(results) if is_kept(each)],
        [at for at, each in enumerate(results) if not each.requires_grad],
    )


def region_step(
    call: Call, signature: OpSignature, solution: Solution, run: Step, forms: list[Form], stand_in: StandIn, kind: Any
) -> Step:
    """`run` computes the results from the shards. `kind` is the type of their tuple, or None if there is only one."""
    group, op, added, factors = call.group, call.op, signature.added.split(), signature.factors.split()
    slots, layouts = {name: call.slot(name) for name in call.operands}, [form.layout for form in forms]
    record_for = cache(
        partial(_rehearsed_record, call, stand_in) if signature.saved == "?" else partial(_declared_record, signature)
    )

    def build(*parts: Tensor) -> list[Tensor]:
        return [wrap_result(form.arrange(part), form) for part, form in zip(parts, forms, strict=True)]

    def step(values: Sequence[Any]) -> Any:
        operands, shards = {name: values[slot] for name, slot in slots.items()}, list(values)
        record = record_for(tuple(name for name, each in operands.items() if each.requires_grad))
        needs = needs_of(operands, solution, group.rank, added, factors if len(factors) > 1 else ())
        token, parts = enter(group, op, needs)
        for slot, part in zip(slots.values(), parts, strict=True):
            shards[slot] = part
        kept = [tensor for name, tensor in operands.items() if name in record.saved]
        computed = run(shards) if kind else [run(shards)]
        linked = leave(group, op, token, Results(computed, layouts, build, kept, record.saved_results))
        results = [each.detach() if at in record.constant else each for at, each in enumerate(linked)]
        return kind(results) if kind else results[0]

    return step
