"""Lets `DistributedDataParallel` average a split model's gradients shard by shard.

Torch's reducer knows only plain tensors. So it is built on a plain *stand-in* for each split parameter, which takes no
part in any graph. For the length of a backward pass, a stand-in's gradient is the shard of its parameter's, and we tell
the reducer when that is ready. Buckets, comm hooks and `no_sync` are then all torch's own.
"""

import inspect
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from sharded import compat
from sharded.errors import ShardingError
from sharded.tensor.autograd import BACKWARD, GradientTarget
from sharded.tensor.form import Form
from sharded.tensor.sharded_tensor import ShardedTensor, wrap
from sharded.tensor.state import before_write, form_of, local_of
from sharded.tensor.terms import align_repeats, is_pooled
from sharded.training.data_groups import buffers_to_broadcast, data_group, groups_of, is_everyone, split_among

_TOOL = "DistributedDataParallel"


def construct(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    options = call.arguments
    module, mesh, given = options["module"], options.get("device_mesh"), options.get("process_group")
    split = split_among([*module.parameters(), *module.buffers()]) if isinstance(module, nn.Module) else []
    if split and (mesh is None or (mesh.ndim == 1 and given is None)):  # torch refuses the rest
        _refuse_options(options, split)
        given = given if mesh is None else mesh.get_group()
        across = data_group(_TOOL, split, given)
        if is_everyone(given):
            options.update(process_group=across, device_mesh=None)
    original(*call.args, **call.kwargs)


def _refuse_options(options: dict[str, Any], split: list[ShardedTensor]) -> None:
    """These go round the reducer, or take a bucket's stand-ins for the parameters."""
    delayed = [each for _, each in options.get("delay_all_reduce_named_params") or ()]
    trained = [each for each in split if each.requires_grad]
    for is_used, what, cure in (
        (options.get("mixed_precision"), "mixed_precision", "use torch.autocast"),
        (split_among(delayed), "delay_all_reduce_named_params", "name only whole parameters there"),
        (any(hasattr(each, "_in_backward_optimizers") for each in trained), "an optimizer in backward", "call step()"),
    ):
        if is_used:
            raise ShardingError(f"{_TOOL}: {what} is not offered for split parameters; {cure}")


def broadcast(original: Callable[..., None], process_group: Any, tensors: Any, /, *args: Any, **kwargs: Any) -> None:
    """Of the first replica's parameters at the start, and of its buffers at each call."""
    original(process_group, buffers_to_broadcast(tensors, process_group), *args, **kwargs)


def build_reducer(
    original: Callable[..., None],
    ddp: Any,
    parameters: list[Tensor],
    are_sparse: list[bool],
    names: dict[int, str],
    /,
    *args: Any,
    **kwargs: Any,
) -> None:
    groups = groups_of(split_among(ddp.module.parameters()))
    if not groups:
        return original(ddp, parameters, are_sparse, names, *args, **kwargs)
    if ddp._use_python_reducer and split_among(parameters):
        raise ShardingError(f"{_TOOL}: optimize_ddp='python_reducer' is not offered for split parameters; unset it")
    # Buckets leave from the last to the first. Pooled gradients come last of all, and would hold up each bucket.
    order = sorted(range(len(parameters)), key=lambda at: not is_pooled(parameters[at], groups[0]))
    parameters = [parameters[at] for at in order]
    pairs = {at: _Pair.of(each) for at, each in enumerate(parameters) if isinstance(each, ShardedTensor)}
    original(
        ddp,
        [pairs[at].stand_in if at in pairs else each for at, each in enumerate(parameters)],
        [are_sparse[old] and at not in pairs for at, old in enumerate(order)],  # a split gradient is always dense
        {at: names[old] for at, old in enumerate(order) if old in names},
        *args,
        **kwargs,
    )
    if not ddp._use_python_reducer:
        # Only this one object is changed, so compilers see no code of ours round a plain model.
        ddp._post_forward = _Relay(ddp, parameters, pairs).after_forward


@dataclass
class _Pair:
    parameter: ShardedTensor
    stand_in: Tensor
    shared: Tensor | None = None  # the gradient's buffer, as the two last agreed on it

    @staticmethod
    def of(parameter: ShardedTensor) -> "_Pair":
        return _Pair(parameter, local_of(parameter).detach().requires_grad_())

    def lend(self) -> None:
        gradient: Any = self.parameter.grad
        if gradient is not None:
            if not isinstance(gradient, ShardedTensor) or form_of(gradient) is not form_of(self.parameter):
                self.parameter.grad = gradient = GradientTarget.of(self.parameter).receive(gradient, BACKWARD)
            before_write(gradient, _TOOL)
        self.stand_in.grad = self.shared = None if gradient is None else local_of(gradient)

    def follow(self) -> None:
        """The reducer may have put a view of its bucket in the gradient's place, or another replica's gradient."""
        if (found := self.stand_in.grad) is not None and found is not self.shared:
            form, self.shared = form_of(self.parameter), found
            self.parameter.grad = wrap(found, Form(form.group, form.layout.summed(), form.strides))

    def take_back(self) -> None:
        self.follow()
        self.stand_in.grad = self.shared = None  # or `zero_grad` would free nothing


class _Relay:
    """Takes the place of the reducer's own hooks, and passes on what autograd does with the parameters."""

    def __init__(self, ddp: Any, parameters: list[Tensor], pairs: dict[int, _Pair]) -> None:
        self._ddp, self._reducer = weakref.ref(ddp), ddp.reducer
        self._reducer._remove_autograd_hooks()
        self._parameters, self._pairs = parameters, pairs
        self._reported: set[int] = set()  # in this backward pass
        self._accumulators: list[Node | None] = [None] * len(parameters)
        self._may_round_apart = False
        self._ending: Callable[[], Any] = lambda: None  # only its backward pass holds it, so an error leaves none

    def after_forward(self, output: Any) -> Any:
        ddp: Any = self._ddp()
        if self._pairs and getattr(ddp, "require_manual_backward_finalization", False):  # which newer releases have
            raise ShardingError(f"{_TOOL}: manual finalization is not offered for split parameters; leave it off")
        output = type(ddp)._post_forward(ddp, output)
        if torch.is_grad_enabled():
            # A sum of three terms rounds by an element's place in its bucket, and a comm hook may do anything.
            self._may_round_apart = ddp.require_backward_grad_sync and (ddp.process_group.size() > 2 or ddp._comm_hooks)
            self._watch_accumulators()
            tensors = list(torch.nn.parallel.distributed._find_tensors(output))
            roots = {each.grad_fn for each in tensors} - {None}
            for root in roots:  # these run outside the inner passes of reentrant checkpoints
                root.register_prehook(_weakly(self._begin))
            if ddp.require_backward_grad_sync and ddp.find_unused_parameters and not ddp.static_graph:
                reached = _nodes_behind(roots)
                used = [pair.stand_in for at, pair in self._pairs.items() if self._accumulators[at] in reached]
                self._reducer.prepare_for_backward([*tensors, _Reach.apply(*used)] if used else tensors)
        return output

    def _watch_accumulators(self) -> None:
        """`Module.to` gives a split parameter a new one, even if it moves nothing.

        Unlike a tensor's hooks, an accumulator's also run when it gets no gradient, and the reducer counts on that.
        """
        reach = _Reach.apply(*self._parameters)  # in torch 2.11, its node dies with it
        for at, (node, _) in enumerate(reach.grad_fn.next_functions if reach.grad_fn else ()):
            if node is not None and node is not self._accumulators[at]:
                self._accumulators[at] = node
                node.register_prehook(_weakly(self._begin))  # a loss may lead here past the outputs
                node.register_hook(_weakly(self._report, at))

    def _begin(self, gradients: tuple) -> None:
        """The reducer reads the gradients of unused parameters as soon as it hears of any other."""
        if self._ending() is None:
            self._reported.clear()
            for pair in self._pairs.values():
                pair.lend()
            ending = partial(compat.after_backward, self._end)  # it queues once more, to come after the reducer's end
            self._ending = weakref.ref(ending)
            compat.after_backward(ending)

    def _report(self, at: int, results: tuple, gradients: tuple) -> None:
        if gradients[0] is None and at in self._reported:
            return  # its pool has nothing for it, since a reentrant checkpoint has given it its gradient
        self._reported.add(at)
        if pair := self._pairs.get(at):
            pair.lend()
        self._reducer._autograd_hook(at)
        if pair:
            pair.follow()

    def _end(self) -> None:
        self._ending = lambda: None
        for pair in self._pairs.values():
            pair.take_back()
        if self._may_round_apart:  # models/drift.py does the same for whole parameters
            gradients = split_among(pair.parameter.grad for pair in self._pairs.values())
            repeated = [each for each in gradients if form_of(each).layout.has_repeats]
            for group in groups_of(repeated):
                align_repeats([each for each in repeated if form_of(each).group is group], group)


def _weakly(method: Callable[..., None], *args: Any) -> Callable[..., None]:
    """A node's hook. The garbage collector can't see through a node, so a cycle would keep the buckets for good."""
    reference = weakref.WeakMethod(method)

    def hook(*given: Any) -> None:
        if alive := reference():
            alive(*args, *given)

    return hook


def _nodes_behind(roots: Iterable[Any]) -> set[Node]:
    nodes, seen = list(roots), set(roots)
    for node in nodes:  # which grow meanwhile
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    return seen


class _Reach(torch.autograd.Function):
    """A node that leads to some leaves, and never runs."""

    @staticmethod
    def forward(ctx: Any, *leaves: Tensor) -> Tensor:
        return torch.empty(0)
