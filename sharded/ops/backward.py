"""These ops start a backward pass, or look at its gradients. Every rank must call them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sharded import compat, features
from sharded.comm import Group
from sharded.comm.calls import joint_call_of_any
from sharded.comm.compiled import Tracer
from sharded.dispatch.registry import composite, route
from sharded.features import Feature
from sharded.tensor.autograd import BACKWARD, STANDS_FOR, GradientTarget, expect_gradient
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import form_of

_is_starting = ContextVar("is_starting", default=False)


@composite("Tensor.requires_grad_")
def requires_grad(func: Callable[..., Any], tensor: ShardedTensor, requires_grad: bool = True) -> Tensor:
    """This needs no communication. The tensor's gradient will lie as the tensor does."""
    with compat.without_subclasses():
        func(tensor, requires_grad)
    expect_gradient(tensor)
    return tensor


@composite("Tensor.register_hook Tensor.register_post_accumulate_grad_hook Tensor.retain_grad")
def watch(func: Callable[..., Any], tensor: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
    """These see the gradient split as the tensor is, which may take communication in the backward pass."""
    with compat.without_subclasses():
        compat.reattach_hooks(tensor)
        expect_gradient(tensor)
        return func(tensor, *args, **kwargs)


def _set_requires_grad(tensor: ShardedTensor, value: bool) -> None:
    requires_grad(Tensor.requires_grad.__set__, tensor, value)  # type: ignore[attr-defined]


def _start(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    features.require(Feature.GRADIENTS)
    token = _is_starting.set(True)
    try:
        with compat.without_subclasses():  # or torch would hand the call back to us
            return func(*args, **kwargs)
    finally:
        _is_starting.reset(token)


def run_engine(
    engine: Callable[..., Any], outputs: Sequence[Any], gradients: Sequence[Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Wraps torch's entry to every backward pass, since one that names only plain tensors may meet sharded ones too."""
    for output, gradient in zip(outputs, gradients, strict=False):
        if isinstance(gradient, ShardedTensor) and isinstance(output, Tensor):
            expect_gradient(output)
    inputs = kwargs.get("inputs") or (args[2] if len(args) > 2 else ())
    for each in inputs:
        if isinstance(each, ShardedTensor):
            expect_gradient(each)
    if inputs and len(args) > 2 and not kwargs.get("accumulate_grad"):
        args = *args[:2], tuple(map(_with_whole_gradient, inputs)), *args[3:]
    with (
        _traced() if compat.has_fake_mode() else joint_call_of_any(BACKWARD, partial(_groups_behind, outputs)),
        # Hooks, and the forward pass that checkpointing repeats, need torch functions as any other code does.
        compat.with_torch_functions() if _is_starting.get() else nullcontext(),
        # With a thread for each device, the collectives of CPU shards would race with those of GPU shards.
        torch.autograd.set_multithreading_enabled(False),
    ):
        found = engine(outputs, gradients, *args, **kwargs)
    if not found:
        return found
    # Torch may take the gradient of an intermediate result before that tensor's hooks have run.
    with torch.set_grad_enabled(kwargs.get("create_graph", len(args) > 1 and args[1])):
        return tuple(
            GradientTarget.of(input).receive(gradient, BACKWARD)
            if gradient is not None and isinstance(input, Tensor)
            else gradient
            for input, gradient in zip(inputs, found, strict=True)
        )


@contextmanager
def _traced() -> Iterator[None]:
    """A compiler traces the backward pass of a graph after that graph has returned."""
    with (tracer := Tracer()).tracing():
        yield
        tracer.finish({})


def _with_whole_gradient(input: Any) -> Any:
    node: Any = input.grad_fn if type(input) is Tensor else None
    return input if node is None else node.metadata.get(STANDS_FOR, input)


def _groups_behind(outputs: Sequence[Any]) -> Iterator[Group]:
    """Those of the tensors and the nodes that a backward pass from these would reach."""
    yield from (form_of(each).group for each in outputs if isinstance(each, ShardedTensor))
    nodes = [each.grad_fn if isinstance(each, Tensor) else each.node for each in outputs]
    seen = set(nodes)
    for node in nodes:  # which grow meanwhile
        if isinstance(leaf := getattr(node, "variable", None), ShardedTensor):
            yield form_of(leaf).group
        elif isinstance(group := getattr(node, "group", None), Group):
            yield group
        following = [each for each, _ in getattr(node, "next_functions", ()) if each not in seen]
        seen.update(following)
        nodes += dict.fromkeys(following)


route(Tensor.requires_grad.__set__, _set_requires_grad, _set_requires_grad)  # type: ignore[attr-defined]
for _func in Tensor.backward, torch.autograd.backward, torch.autograd.grad:
    route(_func, partial(_start, _func), _start)
