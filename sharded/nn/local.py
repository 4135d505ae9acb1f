"""The one boundary between code on whole tensors and code on this rank's parts of them.

Work that crosses it is written once, as a function of an *execution*, which takes operands apart and puts results
together. The boundary picks that at each call: `Eager`, `Recorded` under autograd, or `Traced` under a compiler.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from sharded import compat, dynamo
from sharded.comm import Group
from sharded.comm.reshard import reshard
from sharded.dispatch.noting import note_plain
from sharded.errors import ShapeError
from sharded.kernels.linear import linear, recorded_linear
from sharded.kernels.modes import recorder
from sharded.kernels.wide import product_is_half, wide_linear
from sharded.layout import Layout, Split
from sharded.nn.packed import PackedWeight
from sharded.nn.splits import layout_along, own_part
from sharded.nn.traced import Traced
from sharded.tensor.autograd import converted, is_local, mark_local
from sharded.tensor.form import contiguous_form, pending_form
from sharded.tensor.regions import RegionInput, Results, enter, leave
from sharded.tensor.sharded_tensor import ShardedTensor, local_as, rounded, wrap
from sharded.tensor.state import form_of, lift_needless_guards, local_of
from sharded.tensor.terms import is_pooling


class Eager:
    """Runs work at once, where autograd need not see it."""

    linear, is_half = staticmethod(linear), staticmethod(product_is_half)

    def __init__(self, group: Group, op: str) -> None:
        self.group, self.op = group, op

    @property
    def needs_fixed_shapes(self) -> bool:
        return recorder() is not None

    def wide_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return wide_linear(input, weight, bias).contiguous()

    def compare(self, tensor: Tensor, name: str) -> None:
        """Has the ranks check that a plain operand is the same on all."""
        note_plain(self.group, self.op, name, tensor)

    def shared(self, tensor: Tensor) -> Any:
        """An operand that each rank needs whole, for work that differs between them."""
        if type(tensor) is Tensor:
            return tensor
        return local_as(tensor, Layout(self.group.grid, tensor.shape), self.group, self.op)

    def part(self, tensor: Tensor, dim: int, split: Split) -> Any:
        """An operand of which each rank needs its own spans of `dim`."""
        return own_part(self.group, tensor, dim % tensor.ndim, split, self.op).detach()

    def shard(self, parameter: Any, layout: Layout, *, is_factor: bool = False, is_added_once: bool = False) -> Any:
        """This rank's part of a parameter, which may have been resharded, replaced or quantised since the split."""
        if parameter is None:
            return None
        if type(parameter) is ShardedTensor and form_of(parameter).layout is layout:
            own = local_of(parameter)
        elif type(_fitting(parameter, layout)) is PackedWeight:
            own = parameter.shard(layout, self.group)
        else:
            own = local_as(parameter, layout, self.group, self.op)
        return None if is_added_once and self.group.rank else own

    def enter(self, *operands: Any) -> Sequence[Any]:
        """The local tensors for what the three methods above have returned. Any other value is local already."""
        return operands

    def joined(
        self, local: Tensor, dim: int, split: Split, saved: Sequence[Tensor] = (), keeps_segments: bool = False
    ) -> Tensor:
        """The tensor of which `local` is this rank's part. Without its segments, it may have to be gathered."""
        group = self.group
        layout = layout_along(group, local.shape, dim % local.ndim, split)
        form = contiguous_form(group, layout if keeps_segments else layout.joined())
        return self._leave(
            local,
            layout,
            lambda part: wrap(reshard(group, part, layout, form.layout, self.op).contiguous(), form),
            saved,
        )

    def summed(self, term: Tensor, saved: Sequence[Tensor] = (), to_half: bool = False) -> Tensor:
        """The sum of all ranks' terms. It stays pending, unless it has to be rounded."""
        form = pending_form(self.group, term.shape)
        total = self._leave(term, form.layout, lambda part: wrap(part.contiguous(), form), saved)
        return rounded(total, torch.float16, self.op) if to_half else total

    def first_ranks(self, tensor: Tensor) -> Tensor:
        """Rank 0's values. Each rank keeps its own gradient."""
        return converted(
            tensor,
            lambda: self.group.broadcast(tensor.detach(), 0, self.op),
            lambda gradient: gradient,
            takes_any_gradient=False,
        )

    def _leave(self, local: Tensor, layout: Layout, build: Callable[[Tensor], Tensor], saved: Sequence[Tensor]) -> Any:
        return build(local)


class Recorded(Eager):
    """Makes the work a region, which torch's own autograd differentiates. It serves one call."""

    linear: Any = staticmethod(recorded_linear)
    _token: Tensor | None = None

    def compare(self, tensor: Tensor, name: str) -> None:
        if not is_local(tensor):
            super().compare(tensor, name)

    def shared(self, tensor: Tensor) -> Any:
        if is_local(tensor):
            return tensor
        return RegionInput(tensor, Layout(self.group.grid, tensor.shape), self.group.grid.axes)

    def part(self, tensor: Tensor, dim: int, split: Split) -> Any:
        return RegionInput(tensor, layout_along(self.group, tensor.shape, dim % tensor.ndim, split))

    def shard(self, parameter: Any, layout: Layout, *, is_factor: bool = False, is_added_once: bool = False) -> Any:
        if parameter is None or type(parameter) is PackedWeight:
            return super().shard(parameter, layout)
        is_zero = is_added_once and self.group.rank > 0
        return RegionInput(_fitting(parameter, layout), layout, is_zero=is_zero, is_factor=is_factor)

    def enter(self, *operands: Any) -> Sequence[Any]:
        self._token, parts = enter(self.group, self.op, [each for each in operands if type(each) is RegionInput])
        return [parts.pop(0) if type(each) is RegionInput else each for each in operands]

    def _leave(self, local: Tensor, layout: Layout, build: Callable[[Tensor], Tensor], saved: Sequence[Tensor]) -> Any:
        results = Results([local], [layout], lambda part: [build(part)], saved)
        return leave(self.group, self.op, self._token, results)[0]


Execution = Eager | Traced


def _fitting(parameter: Tensor, layout: Layout) -> Tensor:
    if parameter.shape != layout.shape:
        raise ShapeError(f"a split parameter of shape {list(layout.shape)} has become {list(parameter.shape)}")
    return parameter


class Boundary:
    """Of one module. `op` names its work in traces and errors."""

    def __init__(self, group: Group, op: str) -> None:
        self.group, self._op, self._eager = group, op, Eager(group, op)

    def run(self, work: Callable[..., Any], is_traced: bool, input: Tensor, *others: Any) -> Any:
        """Calls `work(execution, input, *others)`. The others are tensors or None."""
        if not is_compiling():
            if torch.is_grad_enabled() and (is_local(input) or compat.any_requires_grad(input, *others)):
                return work(Recorded(self.group, self._op), input, *others)
            return work(self._eager, input, *others)
        if may_trace(is_traced, input):
            return work(Traced(self.group, self._op, others), input, *others)
        return dynamo.eagerly(self.run, work, is_traced, input, *others)

    def part(self, tensor: Tensor, dim: int, split: Split) -> Tensor:
        return kept(self.run(lambda how, whole: how.enter(how.part(whole, dim, split))[0], True, tensor))

    def shared(self, tensor: Tensor) -> Tensor:
        return self.run(lambda how, whole: how.enter(how.shared(whole))[0], True, tensor)

    def joined(self, local: Tensor, dim: int, split: Split, keeps_segments: bool = False) -> Tensor:
        return self.run(lambda how, part: how.joined(part, dim, split, (), keeps_segments), True, local)

    def first_ranks(self, tensor: Tensor) -> Tensor:
        return self.run(lambda how, own: how.first_ranks(own), True, tensor)


def may_trace(is_wanted: bool = True, *inputs: Any) -> bool:
    """Whether a compiler is at work, and gets this call. Traced work gives whole tensors in place of ShardedTensors.

    So it is wanted only where the code around it has no use for their methods. An export can't break its graph.
    """
    if not is_compiling():
        return False
    dynamo.require_compiling()
    _prepare_weights()
    is_wanted = (is_wanted or dynamo.is_exporting()) and not must_leave_graph()
    return is_wanted and not any(isinstance(each, ShardedTensor) for each in inputs)


def untraced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A call that no compiler looks into."""
    return dynamo.eagerly(function, *args, **kwargs) if is_compiling() else function(*args, **kwargs)


def must_leave_graph() -> bool:
    """Whether a compiler has only a part of a model that may be trained. Traced work has no backward."""
    return torch.is_grad_enabled() and is_compiling() and _is_part_of_eager_call()


def may_be_recorded() -> bool:
    return torch.is_grad_enabled() and not is_compiling()


def kept(local: Tensor) -> Tensor:
    """For a result that stays local. Autograd must know that its gradient is this rank's own."""
    return mark_local(local) if may_be_recorded() else local


@dynamo.constant_in_graphs
def _is_part_of_eager_call() -> bool:
    """Activation checkpointing repeats such parts during the backward pass."""
    return (is_pooling() or compat.is_in_backward()) and dynamo.may_break_graph()


@dynamo.constant_in_graphs
def _prepare_weights() -> bool:
    lift_needless_guards()
    return True
