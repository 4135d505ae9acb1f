"""One call of an op as its rule sees it: tensors are described, so that a cached step can't keep one alive."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded.comm import Group, Subgroup, subgroup_of
from sharded.compat import PLAIN_TYPES
from sharded.errors import NoRule, ShardingError
from sharded.kernels.modes import is_observed, unobserved
from sharded.layout import Layout
from sharded.layout.grid import finest
from sharded.layout.signatures import Solution
from sharded.tensor.form import dim_order
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import form_of, local_of

# Takes the place of one of torch's functions, with that function's arguments.
Entry = Callable[..., Any]
# Runs one kind of call, given the positional arguments followed by the keyword arguments' values.
Step = Callable[[Sequence[Any]], Any]

# Torch's built-in ops also take NumPy's names for their parameters.
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input", "x2": "other"}


def parameter_name(func: Callable[..., Any], keyword: str) -> str:
    return keyword if inspect.isfunction(func) else _NUMPY_NAMES.get(keyword, keyword)


def op_name(name: str) -> str:
    """The name that traces and errors give an op: "add" for `__add__`."""
    return name.strip("_") if name.startswith("__") else name


def is_operator_variant(name: str, prefix: str) -> bool:
    """Whether `name` is the reflected ("r") or in-place ("i") form of an operator."""
    return name.startswith(f"__{prefix}") and hasattr(Tensor, f"__{name[3:]}")


def parameters_of(rule: Callable[..., Any]) -> list[str]:
    """The names that a rule gives to its op's positional arguments."""
    declared = inspect.signature(rule).parameters.values()
    return [each.name for each in declared if each.kind is each.POSITIONAL_OR_KEYWORD][1:]


def apply_source(source: Callable[..., Any], func: Any, first: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a rule or a composite. Arguments that it has no parameters for belong to an overload that it lacks."""
    try:
        if kwargs:
            kwargs = {parameter_name(func, key): value for key, value in kwargs.items()}
        if type(first) is Call and is_observed():  # a rule runs only when the cache lacks its step
            return unobserved(apply_source)(source, func, first, *args, **kwargs)
        return source(first, *args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # it came from inside the source
            raise
        raise NoRule from None


class Operand(NamedTuple):
    """What a rule knows about a tensor argument, plain or sharded."""

    layout: Layout
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_contiguous: bool
    sharded: bool
    subclass: type | None = None  # of a plain tensor; it would carry over to the result

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.strides)

    def meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")

    def miniature(self, full_size: Container[int] = ()) -> Tensor:
        """A small tensor of ones to rehearse on, with its dims in the same order in memory and the same gaps.

        Its dims are at most 2 long, except those in `full_size`.
        """
        shape = [size if size < 2 or dim in full_size else 2 for dim, size in enumerate(self.layout.shape)]
        if self.is_contiguous:
            return torch.ones(shape, dtype=self.dtype, device=self.device)
        strides, extent, gapless = [0] * self.ndim, 1, 1
        for dim in reversed(dim_order(self.strides)):
            if shape[dim] == 1:
                strides[dim] = extent
            elif self.strides[dim]:
                strides[dim] = extent if self.strides[dim] == gapless else 2 * extent
                extent, gapless = shape[dim] * strides[dim], self.strides[dim] * self.shape[dim]
        return torch.ones(extent, dtype=self.dtype, device=self.device).as_strided(shape, strides)


# Makes the tensor that an op is rehearsed on, given an operand's name and its description.
StandIn = Callable[[str, Operand], Tensor]


def miniature_of(name: str, operand: Operand) -> Tensor:
    return operand.miniature()


def holds_tensors(value: Any) -> bool:
    return type(value) in (list, tuple) and any(isinstance(item, Tensor) for item in value)


def flatten(values: Iterable[Any]) -> list[Any]:
    return [item for value in values for item in (value if holds_tensors(value) else [value])]


def _spread_names(names: Sequence[str], lengths: Sequence[int | None]) -> list[str]:
    spread = []
    for name, length in zip(names, lengths, strict=True):
        if length is None:
            spread.append(name)
        else:
            spread += [f"{name}[{index}]" for index in range(length)]
    return spread


class Call:
    """`values` are the positional arguments and then the keyword arguments' values, as steps receive them.

    With `lists`, a list of tensors is spread out among them, and its items are named "tensors[0]" and so on.
    """

    def __init__(
        self,
        op: str,
        func: Callable[..., Any],
        parameters: Sequence[str],
        args: tuple,
        kwargs: dict[str, Any],
        writes: bool,
        lists: bool,
    ) -> None:
        self.op, self.func, self.writes = op, func, writes
        self.positional, self.keywords = len(args), tuple(kwargs)
        names = list(parameters[: len(args)])
        given = (*args, *kwargs.values())
        if len(given) > len(names):
            names += [f"argument{index + 1}" for index in range(len(parameters), len(args))]
            names += [parameter_name(func, key) for key in kwargs]
        values: Sequence[Any] = given
        self.names = names
        self._lengths: list[int | None] = []  # of each argument that is a list of tensors
        if lists:
            self._lengths = [len(value) if holds_tensors(value) else None for value in given]
            self.names = _spread_names(names, self._lengths)
            values = flatten(given)
        self.has_lists = any(self._lengths)
        self._find_ranks(values)
        self.values = [self._describe(value) if isinstance(value, Tensor) else value for value in values]
        self.operands = {name: v for name, v in zip(self.names, self.values, strict=True) if isinstance(v, Operand)}

    def _find_ranks(self, values: Sequence[Any]) -> None:
        forms = [form_of(value) for value in values if type(value) is ShardedTensor]
        groups = {form.group for form in forms}
        if len(groups) > 1:
            raise ShardingError(f"{self.op}: the operands belong to different process groups")
        if not groups:
            raise NoRule
        self.group: Group = groups.pop()
        self.grid = finest([form.layout.grid for form in forms])
        self.has_segments = any(form.layout.segmented_dim is not None for form in forms)

    def _describe(self, tensor: Tensor) -> Operand:
        if isinstance(tensor, ShardedTensor):
            form, local = form_of(tensor), local_of(tensor)
            layout = form.layout if form.layout.grid == self.grid else form.layout.on(self.grid)
            if layout is None:
                raise NoRule
            return Operand(layout, form.strides, local.dtype, local.device, form.is_contiguous, True)
        if hasattr(tensor, "__tensor_flatten__"):
            raise ShardingError(f"{self.op}: a ShardedTensor can't be mixed with a {type(tensor).__name__}")
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise NoRule
        # A compiler's sizes may be symbolic.
        layout, strides = Layout(self.grid, tuple(map(int, tensor.shape))), tuple(map(int, tensor.stride()))
        subclass = None if type(tensor) in PLAIN_TYPES else type(tensor)
        return Operand(layout, strides, tensor.dtype, tensor.device, tensor.is_contiguous(), False, subclass)

    def across(self, layout: Layout, *dims: int) -> Subgroup:
        """The ranks that share `dims` with this one, and hold the same part of the others."""
        return subgroup_of(self.group, layout.grid, layout.axes_of(dims))

    def runs_on_shards(self, solution: Solution) -> None:
        """A rule says here that torch's own op is right on operands that lie so. `questions.py` listens.

        For a view, that holds once the sizes among its arguments are those of the shard.
        """

    @property
    def mutates(self) -> str:
        """For a signature: the name of the operand that this call writes, if it writes one."""
        return "input" if self.writes else ""

    def slot(self, name: str) -> int:
        return self.names.index(name)

    def bind(self, func: Callable[..., Any]) -> Step:
        """`func`, taking its arguments in one list as steps do."""
        if not (self.keywords or self.has_lists):
            return lambda values: func(*values)
        positional, keywords, lengths = self.positional, self.keywords, self._lengths

        def run(values: Sequence[Any]) -> Any:
            if any(lengths):
                items = iter(values)
                values = [next(items) if length is None else tuple(islice(items, length)) for length in lengths]
            return func(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))

        return run

    def unbind(self, step: Callable[[list[Any]], Any]) -> Callable[..., Any]:
        """The inverse of `bind`."""
        return lambda *args, **kwargs: step(flatten((*args, *kwargs.values())))

    def rehearse(self, stand_in: StandIn = miniature_of) -> tuple[Any, dict[str, Any]]:
        """Runs torch's own op on stand-ins, miniatures by default. Returns its result and the arguments by name.

        All ranks see the same stand-ins, so a bad argument raises on all of them before any communication.
        """
        arguments = dict(zip(self.names, self.values, strict=True))
        for name, operand in self.operands.items():
            arguments[name] = stand_in(name, operand)
        return self.bind(self.func)(list(arguments.values())), arguments


def wrap_dim(dim: Any, ndim: int) -> int:
    """As torch reads a dim: negative ones count from the end, and a scalar has one."""
    if not isinstance(dim, Integral):
        raise NoRule
    ndim = max(ndim, 1)
    if not -ndim <= int(dim) < ndim:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-ndim}, {ndim - 1}], but got {dim})")
    return int(dim) % ndim


def wrap_dims(dims: Any, ndim: int) -> list[int]:
    return [wrap_dim(dim, ndim) for dim in (dims if isinstance(dims, list | tuple) else [dims])]
