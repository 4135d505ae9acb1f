"""These ops start a backward pass, or look at its gradients. Every rank must call them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from sharded import compat
from sharded.dispatch.registry import composite, route
from sharded.tensor.autograd import expect_gradient
from sharded.tensor.sharded_tensor import ShardedTensor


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


def _listed(tensors: Any) -> list[Any]:
    return (
        list(tensors.values() if isinstance(tensors, dict) else tensors)
        if not isinstance(tensors, Tensor)
        else [tensors]
    )


def _edges(tensors: Any) -> list[Any]:
    """Torch would hand ShardedTensors back to us. With that turned off, it would be off in users' hooks too."""
    edges = _listed(tensors)
    for at, tensor in enumerate(edges):
        if isinstance(tensor, Tensor):
            if not tensor.requires_grad:
                raise RuntimeError(f"element {at} of tensors does not require grad and does not have a grad_fn")
            with compat.without_subclasses():
                edges[at] = get_gradient_edge(tensor)
    return edges


def _first_gradients(outputs: Any, gradients: Any) -> Any:
    """A plain output may be given a sharded gradient."""
    for output in _listed(outputs):
        if isinstance(output, Tensor) and not isinstance(output, ShardedTensor):
            expect_gradient(output)
    return gradients


def _backward(tensors: Any, grad_tensors: Any = None, inputs: Any = None, **options: Any) -> None:
    if inputs is not None:
        for tensor in _listed(inputs):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.retain_grad()  # as torch does. It is nothing to a leaf.
        inputs = _edges(inputs)
    torch.autograd.backward(_edges(tensors), _first_gradients(tensors, grad_tensors), inputs=inputs, **options)


def _backward_method(tensor: Tensor, gradient: Any = None, **options: Any) -> None:
    _backward(tensor, gradient, **options)


def _grad(
    outputs: Any, inputs: Sequence[Any], grad_outputs: Any = None, materialize_grads: bool = False, **options: Any
) -> tuple:
    for tensor in inputs:
        if isinstance(tensor, ShardedTensor):
            expect_gradient(tensor)
    found = torch.autograd.grad(_edges(outputs), _edges(inputs), _first_gradients(outputs, grad_outputs), **options)
    if not materialize_grads:
        return found
    return tuple(torch.zeros_like(tensor) if each is None else each for each, tensor in zip(found, inputs, strict=True))


route(Tensor.requires_grad.__set__, _set_requires_grad, _set_requires_grad)  # type: ignore[attr-defined]
route(Tensor.backward, _backward_method, _backward_method)
route(torch.autograd.backward, _backward, _backward)
route(torch.autograd.grad, _grad, _grad)
