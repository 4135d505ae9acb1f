"""These ops join tensors, or repeat one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sharded.dispatch.call import Call, Operand, Step, wrap_dim
from sharded.dispatch.registry import composite, rule
from sharded.dispatch.steps import by_signature, solve_call
from sharded.errors import NoRule, ShapeError
from sharded.layout import Layout
from sharded.layout.signatures import OpSignature, Solution, pattern
from sharded.layout.views import narrowed
from sharded.ops.along import along
from sharded.ops.fused import joined_in_place


@rule("cat concat concatenate", lists=True)
def cat(call: Call, tensors: Sequence[Operand], dim: int = 0) -> Step:
    """Joining along the split dim moves what it must for the result to lie in even chunks, unless a layer
    wants it in segments. Other dims need no communication.
    """
    # Torch skips a 1-D tensor without elements, whatever the others' shape.
    parts = {name: each for name, each in call.operands.items() if each.shape != (0,)}
    if len(call.operands) != len(tensors) or not parts or not all(each.ndim for each in parts.values()):
        raise NoRule
    ndim = next(iter(parts.values())).ndim
    dim = wrap_dim(dim, ndim)
    inputs = {
        name: pattern(ndim, {dim: f"part{call.slot(name)}"}) if name in parts else "none" for name in call.operands
    }
    signature = OpSignature(inputs, [pattern(ndim, {dim: "?"})])
    solution = solve_call(call, signature)
    (output,) = solution.outputs
    length = sum(each.shape[dim] for each in parts.values())
    output = Layout(output.grid, [length if size < 0 else size for size in output.shape], output.splits)
    split = next(filter(None, (each.layout.splits[dim] for each in parts.values())), None)
    if split and set(split.axes) <= set(output.replica_axes):
        in_place = joined_in_place(call.group, [each.layout for each in parts.values()], dim)
        output, start = output.with_split(dim, in_place or split.rechunked(length, 1)), 0
        for name, part in parts.items():
            solution.inputs[name] = narrowed(output, dim, start, part.shape[dim])
            start += part.shape[dim]
    return by_signature(call, signature, solution=Solution(solution.inputs, [output]))


@rule("stack", lists=True)
def stack(call: Call, tensors: Sequence[Operand], dim: int = 0) -> OpSignature:
    """Stacking needs no communication."""
    if len(call.operands) != len(tensors):
        raise NoRule
    if len({each.ndim for each in tensors}) > 1:
        raise ShapeError(f"stack expects each tensor to be equal size, but got {[each.layout for each in tensors]}")
    labels = pattern(tensors[0].ndim).split()
    inputs = dict.fromkeys(call.operands, " ".join(labels))
    labels.insert(wrap_dim(dim, len(labels) + 1), "?")
    return OpSignature(inputs, [" ".join(labels)])


@composite("hstack vstack row_stack dstack column_stack")
def stack_on_a_fixed_dim(func: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
    """These communicate as `cat` does."""
    if func is torch.column_stack:
        return torch.cat([each.reshape(each.numel(), 1) if each.ndim < 2 else each for each in tensors], 1)
    if func is torch.hstack:
        return torch.cat([torch.atleast_1d(each) for each in tensors], 1 if tensors[0].ndim > 1 else 0)
    if func is torch.dstack:
        return torch.cat([torch.atleast_3d(each) for each in tensors], 2)
    return torch.cat([torch.atleast_2d(each) for each in tensors])


@rule("repeat tile")
def repeat(call: Call, input: Operand, *counts: Any) -> Step:
    """Repeating along the split dim gathers the whole tensor. Other dims need no communication."""
    if len(call.operands) > 1:
        raise NoRule
    counts = tuple(counts[0]) if len(counts) == 1 and isinstance(counts[0], tuple | list) else counts
    if len(counts) > input.ndim:
        extra = (None,) * (len(counts) - input.ndim)
        return lambda values: call.func(values[0][extra], counts)
    return along(call, [dim for dim, count in enumerate(counts, input.ndim - len(counts)) if count != 1])
