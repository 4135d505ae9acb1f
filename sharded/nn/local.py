"""The one boundary between code on whole tensors and code on this rank's parts of them.

Work that crosses it is written once, as a function of an *execution*, which takes operands apart and puts results
together. The boundary picks that at each call: `Eager`, `Recorded` under autograd, or `Traced` for a graph
of any length. In any other graph the work is one node, which runs as in eager code.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from sharded import compat, dynamo, markers
from sharded.comm import Group
from sharded.comm.reshard import reshard
from sharded.dispatch.noting import note_plain
from sharded.errors import ShapeError, not_exportable
from sharded.kernels.linear import linear, recorded_linear
from sharded.kernels.modes import recorder
from sharded.kernels.packed import Packed
from sharded.kernels.wide import product_is_half, wide_linear
from sharded.layout import Layout, Split
from sharded.nn.packed import PackedWeight, Packing
from sharded.nn.splits import layout_along, own_part
from sharded.nn.traced import Traced
from sharded.tensor.autograd import converted, is_local, mark_local
from sharded.tensor.form import contiguous_form, pending_form
from sharded.tensor.regions import RegionInput, Results, enter, leave
from sharded.tensor.sharded_tensor import ShardedTensor, local_as, rounded, wrap
from sharded.tensor.state import form_of, lift_needless_guards, local_of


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
_PACKED = "a packed weight"


def _fitting(parameter: Tensor, layout: Layout) -> Tensor:
    if parameter.shape != layout.shape:
        raise ShapeError(f"a split parameter of shape {list(layout.shape)} has become {list(parameter.shape)}")
    return parameter


class Boundary:
    """`op` names the work in traces and errors."""

    def __init__(self, group: Group, op: str) -> None:
        self.group, self._op, self._eager = group, op, Eager(group, op)

    def __deepcopy__(self, memo: dict) -> "Boundary":
        return self

    def run(self, work: Callable[..., Any], is_traced: bool, input: Tensor, *others: Any) -> Any:
        """Calls `work(execution, input, *others)`. The others are tensors or literals."""
        if is_compiling() and dynamo.is_reading():
            if may_trace(is_traced, input):
                return work(Traced(self.group, self._op, others), input, *others)
            return markers.in_graph(self._run_in_node, work, input, *[_in_parts(each) for each in others])
        if torch.is_grad_enabled() and (is_local(input) or compat.any_requires_grad(input, *others)):
            return work(Recorded(self.group, self._op), input, *others)
        return work(self._eager, input, *others)

    def _run_in_node(self, work: Callable[..., Any], input: Tensor, *others: Any) -> Any:
        if torch.compiler.is_exporting():
            raise not_exportable(self._op)
        return self.run(work, False, input, *map(_from_parts, others))

    def part(self, tensor: Tensor, dim: int, split: Split) -> Tensor:
        return kept(self.run(_part, True, tensor, dim, *split))

    def shared(self, tensor: Tensor) -> Tensor:
        return self.run(_shared, True, tensor)

    def joined(self, local: Tensor, dim: int, split: Split, keeps_segments: bool = False) -> Tensor:
        return self.run(_joined, True, local, dim, keeps_segments, *split)

    def first_ranks(self, tensor: Tensor) -> Tensor:
        return self.run(_first_ranks, True, tensor)


boundary_of = lru_cache(maxsize=64)(Boundary)  # a graph guards on its boundaries, so layers share them


def _part(how: Execution, whole: Tensor, dim: int, *split: Any) -> Tensor:
    return how.enter(how.part(whole, dim, Split(*split)))[0]


def _shared(how: Execution, whole: Tensor) -> Tensor:
    return how.enter(how.shared(whole))[0]


def _joined(how: Execution, part: Tensor, dim: int, keeps_segments: bool, *split: Any) -> Tensor:
    return how.joined(part, dim, Split(*split), (), keeps_segments)


def _first_ranks(how: Execution, own: Tensor) -> Tensor:
    return how.first_ranks(own)


def _in_parts(value: Any) -> Any:
    """Dynamo takes a packed weight for an ordinary object, so a node gets what it is made of."""
    if not isinstance(value, PackedWeight):
        return value
    return _PACKED, value.qdata, value.scale, value.zeros, *value.packing[:6]


def _from_parts(value: Any) -> Any:
    is_packed = isinstance(value, tuple) and value[:1] == (_PACKED,)
    return PackedWeight(Packed(*value[1:7]), Packing(*value[4:])) if is_packed else value


def may_trace(is_wanted: bool = True, *inputs: Any) -> bool:
    """Whether a compiler is to get this call as `Traced` work, which takes any number of tokens but has no backward.

    That gives whole tensors in place of ShardedTensors, so it is wanted only where the code around it has no use for
    their methods. An export has no other way.
    """
    if not (is_compiling() and dynamo.is_reading()):
        return False
    dynamo.require_compiling()
    _prepare_weights()
    is_wanted = dynamo.is_exporting() or (is_wanted and (not torch.is_grad_enabled() or _has_any_length()))
    return is_wanted and not any(isinstance(each, ShardedTensor) for each in inputs)


def may_be_recorded() -> bool:
    return torch.is_grad_enabled() and not (is_compiling() and may_trace())


def kept(local: Tensor) -> Tensor:
    """For a result that stays local. Autograd must know that its gradient is this rank's own."""
    return markers.in_graph(mark_local, local) if may_be_recorded() else local


@dynamo.constant_in_graphs
def choose_any_length(is_wanted: bool) -> bool:
    """For the rest of the graph that Dynamo is making, which then has no backward. The outermost model chooses."""
    return dynamo.facts_of_graph().setdefault("any length", is_wanted)


@dynamo.constant_in_graphs
def _has_any_length() -> bool:
    return dynamo.facts_of_graph().get("any length", False)


@dynamo.constant_in_graphs
def _prepare_weights() -> bool:
    lift_needless_guards()
    return True
