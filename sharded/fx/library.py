"""Defines the ops of `torch.ops.sharded`. `torch.library.custom_op` would import Dynamo, and costs more a call.

Users store graphs that hold these ops, the private ones too. So an op keeps its name and its meaning, and may only gain
arguments at the end, with defaults.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sharded import compat, dynamo
from sharded.comm import Group, group_of
from sharded.tensor.autograd import refuse_backward

_library = torch.library.Library("sharded", "DEF")
_TWIN = "_no_grad"

# A private op has a twin for graphs that need no gradient, since autograd's wrapper costs more than many of the ops.
# Only a twin may be captured in a CUDA graph. Whoever picks it must know that its messages don't go through the host.
TWINS: dict[Any, Any] = {}
NOT_CAPTURED: list[str] = []  # the names of the ops that may communicate, and are no twins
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
    tags = [torch.Tag.pt2_compliant_tag]
    if "group_name" in signature and not name.endswith(_TWIN):
        tags.append(torch.Tag.cudagraph_unsafe)
        NOT_CAPTURED.append(f"sharded::{name}")
    _library.define(name + signature, tags=tags)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sharded::{name}", fake, lib=_library)
    op = getattr(torch.ops.sharded, name).default
    if keeps_order:
        dynamo.keep_in_graphs(op)
    return op


# Compilers trace the backward pass ahead of time, so the refusal is an op, which raises only when it is run.
_no_gradient = _register(
    "_no_gradient",
    "(Tensor gradient, SymInt[] shape, str op) -> Tensor",
    lambda gradient, shape, op: refuse_backward(
        f"{op}, or any other op of a graph that was exported, rewritten, or compiled for any length in eval mode; "
        "compile a model in train mode, or without asking for dynamic shapes"
    ),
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
        TWINS[op] = _register(name + _TWIN, signature, real, fake, keeps_order)
        _library.impl(name + _TWIN, torch.library.fallthrough_kernel, "Autograd")
    return op


def define_check(name: str, parameters: str, real: Callable[..., None]) -> Any:
    """Adds an op that has no result, and that compilers keep because it may raise."""
    op, twin = (
        _register(each, f"({parameters}) -> ()", real, lambda *args: None, keeps_order=True)
        for each in (name, name + _TWIN)
    )
    TWINS[op] = twin
    return op


class _Shape:
    """Stands for an input in the backward pass, which must not keep the input itself alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape = tensor.shape
