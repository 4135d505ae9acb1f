"""Keeps a model's whole parameters equal on all ranks, by giving their gradients rank 0's bits.

Each rank computes those gradients itself, and a GPU's kernels may round differently from one run to the next. Adam
would then take different steps. A gradient that differs by more than rounding is left as it is, so that this hides
nothing: it may be a term that the user is about to sum.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from sharded import compat
from sharded.comm import Group
from sharded.kernels.modes import unobserved
from sharded.nn.weights import in_order_of_names
from sharded.tensor.autograd import BACKWARD
from sharded.tensor.terms import is_pooling, pooling, to_pool

_BUCKET_BYTES = 1 << 25
_ROUNDING, _ROUNDING_16_BITS = 0.01, 0.05  # as a share of a gradient's largest element
_NOISE = 1e-5  # as a share of the largest gradient. One that is 0 in theory is all rounding error.

# By the id of the model. Only its backward pass holds each, so one that has raised leaves none behind.
_queued: "WeakValueDictionary[int, Any]" = WeakValueDictionary()


@contextmanager
def whole_gradients(model: nn.Module, group: Group, output: Callable[[], Any]) -> Iterator[None]:
    """Goes round a call of the model. Small gradients are summed together, and all are then made equal."""
    if is_pooling() or not torch.is_grad_enabled():  # the call of a model that holds this one has seen to them
        yield
        return
    parameters = in_order_of_names(model.named_parameters(remove_duplicate=False))
    gradients = _WholeGradients(model, parameters, group)
    with pooling(to_pool(parameters, group), group) as slots:
        yield
    gradients.follow([output(), list(slots.values())[:1]])  # a slot serves a loss on what a hook has kept


class _WholeGradients:
    """Serves the backward passes through one call of a model."""

    def __init__(self, model: nn.Module, parameters: Sequence[Tensor], group: Group) -> None:
        self._key, self._group = id(model), group
        self._parameters = [each for each in parameters if type(each) is nn.Parameter and each.requires_grad]
        for each in filter(compat.has_accumulation_hooks, self._parameters):
            if not any(isinstance(hook, _AtOnce) for hook in compat.tensor_hooks(each).values()):
                each.register_hook(_AtOnce(group))

    def follow(self, output: Any) -> None:
        """Any backward pass that reaches a tensor in `output` then ends by making the gradients equal."""
        for leaf in compat.tree_leaves(output) if self._parameters else ():
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.grad_fn.register_prehook(self._queue)
            elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
                self.follow([getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)])

    def _queue(self, gradients: Any) -> None:
        if self._key not in _queued:
            # It queues once more, so as to come after DistributedDataParallel, which writes the gradients.
            _queued[self._key] = callback = partial(compat.after_backward, self._equalize)
            compat.after_backward(callback)

    def _equalize(self) -> None:
        _queued.pop(self._key, None)
        take_first_ranks([each.grad for each in self._parameters], self._group)


def take_first_ranks(gradients: list[Any], group: Group) -> None:
    """In place, for the dense ones."""
    for bucket in _buckets(gradients):
        _take_first_ranks(bucket, group)


class _AtOnce:
    """The hook of a parameter whose gradient is used as soon as it is there, as by an optimizer inside `backward`."""

    __torch_unserializable__ = True  # or pickling the parameter would warn

    def __init__(self, group: Group) -> None:
        self._group = group

    def __call__(self, gradient: Any) -> Tensor | None:
        if not _is_dense(gradient) or gradient.requires_grad:
            return None
        _take_first_ranks([copy := gradient.clone()], self._group)
        return copy


def _is_dense(gradient: Any) -> bool:
    return type(gradient) is Tensor and gradient.layout is torch.strided and gradient.numel() > 0


def _buckets(gradients: list[Any]) -> Iterator[list[Tensor]]:
    kinds: dict[tuple, list[Tensor]] = {}
    for gradient in filter(_is_dense, gradients):
        kinds.setdefault((gradient.dtype, gradient.device), []).append(gradient)
    for alike in kinds.values():
        start = size = 0
        for stop, gradient in enumerate(alike, 1):
            size += gradient.nbytes
            if size >= _BUCKET_BYTES or stop == len(alike):
                yield alike[start:stop]
                start, size = stop, 0


@unobserved
@torch.no_grad()
def _take_first_ranks(gradients: list[Tensor], group: Group) -> None:
    """In place. It reads no value on the host unless the values lie there, and starts no kernel for each gradient."""
    own = torch.cat([each.flatten() for each in gradients]) if len(gradients) > 1 else gradients[0].flatten()
    first = group.broadcast(own, 0, BACKWARD)
    if group.rank == 0 or (own.is_cpu and torch.equal(own, first)):
        return
    lengths = [each.numel() for each in gradients]
    sizes, gaps = (torch.stack(compat.norm_of_each(each.split(lengths), torch.inf)) for each in (first, own - first))
    rounding = _ROUNDING_16_BITS if own.itemsize <= 2 else _ROUNDING
    are_close = gaps.isfinite() & (gaps <= rounding * sizes + _NOISE * sizes.nan_to_num(0, 0).max())
    is_taken = torch.cat([each.expand(length) for each, length in zip(are_close, lengths, strict=True)])
    results = torch.where(is_taken, first, own).split(lengths)
    compat.copy_each(gradients, [each.view(like.shape) for each, like in zip(results, gradients, strict=True)])
