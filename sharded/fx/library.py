"""Defines the ops of `torch.ops.sharded`. `torch.library.custom_op` would import Dynamo, and costs more a call.

Users store graphs that hold these ops, the private ones too. So an op keeps its name and its meaning, and may only gain
arguments at the end, with defaults.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sharded import compat
from sharded.comm import Group, group_of
from sharded.tensor.autograd import refuse_backward

_library = torch.library.Library("sharded", "DEF")

# Autograd's wrapper costs more than many of the ops. So a private op has a twin without it, for graphs that need none.
WITHOUT_AUTOGRAD: dict[Any, Any] = {}
COLLECTIVES: set[Any] = set()  # of models, whose order compilers must keep


def process_group(name: str) -> dist.ProcessGroup:
    try:
        return compat.resolve_process_group(name)
    except RuntimeError:
        raise ValueError(f"this rank is in no process group named {name!r}: pass a group's `group_name`") from None


def group_named(name: str) -> Group:
    return group_of(process_group(name))


def _register(
    name: str, signature: str, real: Callable[..., Any], fake: Callable[..., Any], keeps_order: bool = False
) -> Any:
    _library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sharded::{name}", fake, lib=_library)
    op = getattr(torch.ops.sharded, name).default
    if keeps_order:
        compat.keep_in_graphs(op)
    return op


# Compilers trace the backward pass ahead of time, so the refusal is an op, which raises only when it is run.
_no_gradient = _register(
    "_no_gradient",
    "(Tensor gradient, SymInt[] shape, str op) -> Tensor",
    lambda gradient, shape, op: refuse_backward(f"{op}, or any other op of a compiled or rewritten graph"),
    lambda gradient, shape, op: gradient.new_empty(shape),
)


def define(
    name: str, signature: str, real: Callable[..., Any], fake: Callable[..., Any], *, keeps_order: bool = False
) -> Any:
    """Adds an op whose backward pass raises, with the docstring of `real`.

    Args:
        real: Computes it.
        fake: Gives tracers the shapes of its results.
        keeps_order: For a collective in a model. Ranks have shards of different sizes, so their compilers might order
            two collectives differently, or drop one whose result is empty.
    """

    def note_shapes(ctx: Any, inputs: tuple, output: Any) -> None:
        ctx.inputs = compat.tree_map_only(Tensor, _Shape, list(inputs))

    def backward(ctx: Any, gradient: Tensor, *others: Tensor) -> tuple:
        def refusal(input: Any, is_needed: Any) -> Any:
            if isinstance(is_needed, list):
                return list(map(refusal, input, is_needed))
            return _no_gradient(gradient, input.shape, name.lstrip("_")) if is_needed else None

        return tuple(map(refusal, ctx.inputs, ctx.needs_input_grad))

    op = _register(name, signature, real, fake, keeps_order)
    torch.library.register_autograd(op, backward, setup_context=note_shapes, lib=_library)
    if keeps_order:
        COLLECTIVES.add(op)
    op.__doc__ = real.__doc__
    op.overloadpacket.__doc__ = real.__doc__  # which is `torch.ops.sharded.<name>`
    if name.startswith("_"):
        WITHOUT_AUTOGRAD[op] = _register(f"{name}_no_grad", signature, real, fake, keeps_order)
        _library.impl(f"{name}_no_grad", torch.library.fallthrough_kernel, "Autograd")
    return op


def define_check(name: str, parameters: str, real: Callable[..., None]) -> Any:
    """Adds an op that has no result, and that compilers keep because it may raise."""
    return _register(name, f"({parameters}) -> ()", real, lambda *args: None, keeps_order=True)


class _Shape:
    """Stands for an input in the backward pass, which must not keep the input itself alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape = tensor.shape
