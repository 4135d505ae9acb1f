"""Finds column and row layers, heads and fused layers from what a model's code does with the data.

Modules are tried from the innermost outwards, as copies whose linear layers give labels. That shows which input
features of a later layer need each output feature of an earlier one. It is a guess, since the arguments are made up. A
poor guess costs communication, and never changes a result.
"""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sharded import compat
from sharded.layout import Span, Split
from sharded.layout.spans import end_to_end
from sharded.models.blocks.heads import scaled, shares
from sharded.models.planning.apart import apart
from sharded.models.planning.labels import CALL, Labels, joined, thinned
from sharded.models.planning.stand_ins import Arguments, Copier, guesses
from sharded.nn.layers import ParallelLinear
from sharded.nn.splits import split_of_parts
from sharded.nn.transposed import is_transposed

_MOST_WORK = 1 << 25  # for the tries of one module, in the units of `Labels.work`. That is about half a second.


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | ParallelLinear) or is_transposed(module)


def features_of(layer: Any) -> tuple[int, int]:
    """A linear layer's inputs and outputs."""
    if isinstance(layer, ParallelLinear):
        return layer.in_features, layer.out_features
    rows, columns = layer.weight.shape
    return (rows, columns) if is_transposed(layer) else (columns, rows)


def join(*names: str) -> str:
    return ".".join(filter(None, names))


def ancestors(name: str) -> list[str]:
    parts = name.split(".") if name else []
    return [".".join(parts[:count]) for count in range(len(parts))]


def holder_of(names: Iterable[str]) -> str:
    return max(set.intersection(*(set(ancestors(name)) for name in names)), key=len)


@dataclass(frozen=True, eq=False)
class Reach:
    """For each output feature of a layer, the first and the last input feature of the row layers that needs it."""

    first: Tensor
    last: Tensor
    _splits: dict[tuple, Split] = field(default_factory=dict)

    @staticmethod
    def of_heads(features: int, size: int, unit: int, width: int) -> Reach:
        """Each run of `size` features serves the next `unit` of the row layer's `width`, starting over at its end."""
        with compat.out_of_sight():
            first = torch.arange(features) // size * unit % width
            return Reach(first, first + unit - 1)

    def split_for(self, held: Iterable[Iterable[Span]]) -> Split:
        """Gives each rank what its spans of the row layers' inputs need."""
        key = tuple(map(tuple, held))
        if key not in self._splits:
            with compat.out_of_sight():
                self._splits[key] = Split.from_segments((0,), map(self._needed_by, key), len(self.first))
        return self._splits[key]

    def _needed_by(self, spans: Iterable[Span]) -> list[Span]:
        is_needed = torch.zeros(len(self.first) + 2, dtype=torch.bool)
        for start, stop in spans:
            is_needed[1:-1] |= (self.first < stop) & (self.last >= start) & (start < stop)
        edges = is_needed.diff().nonzero().flatten().tolist()
        return list(zip(edges[::2], edges[1::2], strict=True))


@dataclass(frozen=True)
class Block:
    """Column layers, and the row layers that their results flow into."""

    columns: dict[str, Reach]
    shared: tuple[str, ...]  # layers whose whole result every head needs, such as a single KV head
    rows: tuple[str, ...]
    width: int  # of the row layers' inputs
    units: tuple[tuple[int, int], ...]  # the (size, count) of the runs of those that need nothing of each other
    head_size: int  # or 0 without attention
    outer_widths: tuple[int, ...]  # of the column layers' inputs and the row layers' outputs
    inside: dict[str, str]  # the other modules that the layers' results pass through, each with such a layer

    @property
    def layers(self) -> tuple[str, ...]:
        return *self.columns, *self.shared, *self.rows

    @property
    def holder(self) -> str:
        """The smallest module that holds all its layers."""
        return holder_of(self.layers)

    @property
    def is_wide(self) -> bool:
        """Whether it is attention, or an MLP that widens or has a gate."""
        is_gated = sum(len(each.first) for each in self.columns.values()) > self.width
        return (
            bool(self.head_size)
            or self.width > max(self.outer_widths)
            or (is_gated and len(set(self.outer_widths)) == 1)
        )

    @property
    def is_bottleneck(self) -> bool:
        return not self.is_wide and 2 * self.width < min(self.outer_widths)

    @property
    def can_be_cut(self) -> bool:
        return sum(count for _, count in self.units) > 1

    def row_split(self, ranks: int) -> Split:
        """Deals out each run of equal units, such as the heads and the MLP that share Flux's row layer."""
        return split_of_parts([scaled(end_to_end(shares(count, ranks)), size) for size, count in self.units])

    def below(self, parent: str) -> Block:
        full = partial(join, parent)
        return replace(
            self,
            columns={full(name): each for name, each in self.columns.items()},
            shared=tuple(map(full, self.shared)),
            rows=tuple(map(full, self.rows)),
            inside={full(name): full(layer) for name, layer in self.inside.items()},
        )


class Flow(NamedTuple):
    """The blocks in those of a model's modules that `names` has, and which modules didn't run."""

    blocks: list[Block]
    has_failed: dict[str, bool]  # for each module that was tried, whether it raised every time

    @staticmethod
    def of(model: nn.Module, names: Collection[str], example: Arguments | None = None) -> Flow:
        if not names:
            return Flow([], {})
        flow, failure = apart(lambda model, example: _Search(model, names).run(example), model, example)
        if failure is not None:
            warnings.warn(f"parallelize could not follow example_inputs to the end: {failure}", stacklevel=2)
        return flow


class _Search:
    def __init__(self, model: nn.Module, names: Collection[str]) -> None:
        self._model, self._names = model, names
        self.blocks: list[Block] = []
        self.has_failed: dict[str, bool] = {}
        self._closed = set(model.modules()) - {model.get_submodule(name) for name in names}
        for each in model.modules():
            if isinstance(each, torch.jit.ScriptModule):  # whose state can't be copied
                self._closed.update(each.modules())
            elif is_linear(each) or isinstance(each, nn.MultiheadAttention):
                self._closed.update(list(each.modules())[1:])
        self._settled = set(self._closed)
        self._known: dict[tuple, tuple[list[Block], bool]] = {}

    def run(self, example: Arguments | None) -> tuple[Flow, str | None]:
        """With the example's error, if it was needed and raised one."""
        model, failure = self._model, None
        for name in sorted(self._names, key=lambda name: -len(name.split(".")) if name else 0):
            self._add(model, name)
        if example is not None and any(self.has_failed.values()):
            run = _Run(model, self._open_layers(model), self._closed, example, math.inf)
            self._settle(model, run.blocks())
            if (failure := run.failure) is None:
                self.has_failed.clear()
        return Flow(_disjoint(sorted(self.blocks, key=lambda each: not each.is_wide)), self.has_failed), failure

    def _add(self, model: nn.Module, name: str) -> None:
        module = model.get_submodule(name)
        layers = self._open_layers(module)
        if len(layers) < 2 or type(module).forward is nn.Module.forward:
            return
        key = tuple((inner, each in self._settled, *facts_of(each)) for inner, each in module.named_modules())
        if key not in self._known:
            best = self._best_of(module, layers)
            self._known[key] = best.blocks(), best.failure is not None
        blocks, has_failed = self._known[key]
        self._settle(model, [each.below(name) for each in blocks])
        self.has_failed[name] = has_failed

    def _open_layers(self, module: nn.Module) -> dict[nn.Module, str]:
        return {each: name for name, each in module.named_modules() if is_linear(each) and each not in self._settled}

    def _best_of(self, module: nn.Module, layers: dict[nn.Module, str]) -> _Run:
        arguments = guesses(module, [features_of(each)[0] for each in module.modules() if is_linear(each)])
        attempt = partial(_Run, module, layers, self._closed, most_work=8 * _MOST_WORK)
        best = run = attempt(next(arguments))
        work = 0
        with suppress(StopIteration):
            while best.progress[:2] != (len(layers), True) and work < _MOST_WORK and not run.has_exited:
                run = attempt(arguments.send(run.progress))
                best, work = max(best, run, key=attrgetter("progress")), work + run.work
        return best

    def _settle(self, model: nn.Module, blocks: list[Block]) -> None:
        """A narrow block may be two layers that each belong to another one, which an outer module will show."""
        self.blocks += blocks
        self._settled |= {model.get_submodule(name) for block in blocks if block.is_wide for name in block.layers}


def _disjoint(blocks: list[Block]) -> list[Block]:
    """Leaves out those that share a layer with an earlier one."""
    kept, taken = [], set[str]()
    for block in blocks:
        if taken.isdisjoint(block.layers):
            kept.append(block)
            taken.update(block.layers)
    return kept


def facts_of(module: nn.Module) -> tuple:
    """They are the same for layers that differ only in their index."""
    state = {name: value for name, value in vars(module).items() if name != "layer_idx"}
    settings = [item for item in state.items() if isinstance(item[1], int | float | str | None)]
    shapes = [each.shape for each in compat.parameter_table(module).values() if each is not None]
    return type(module), id(state.get("config")), *settings, *shapes


class _Run:
    """One call of a copy of a module. Only `layers` give labels, and the `closed` modules don't run."""

    def __init__(
        self,
        module: nn.Module,
        layers: dict[nn.Module, str],
        closed: set[nn.Module],
        arguments: Arguments,
        most_work: float,
    ) -> None:
        self._closed = closed
        self._layers, self._names = layers, {each: name for name, each in module.named_modules()}
        self._labels = Labels(most_work)
        self._outputs: dict[nn.Module, tuple[int, Tensor]] = {}  # the first label, and the values of all
        self._inputs: dict[nn.Module, list[Tensor]] = {}
        self._passed: dict[str, nn.Module] = {}  # for each other module, a layer whose labels it got
        self.failure: str | None = None
        self._ops = 0  # that ran before it
        self.has_exited = False
        try:
            twin, (args, kwargs) = Copier(self._call_for)((module, arguments))
            with self._labels:
                output = twin(*args, **kwargs)
            self._labels.escape(output)
        except Exception as error:  # it holds something that can't be copied
            self._note_failure(error)
        except SystemExit as error:  # such as that for a stall, which other arguments would only repeat
            self._note_failure(error)
            self.has_exited = True
        self.work = self._labels.work + CALL * len(self._names)
        self.progress = len(self._outputs), self.failure is None, self._ops

    def _call_for(self, module: nn.Module, twin: nn.Module) -> Callable[..., Any]:
        if is_linear(module):
            vars(twin)["forward"] = partial(self._linear, module)
        elif isinstance(module, nn.MultiheadAttention):
            vars(twin)["forward"] = partial(self._attention, module)
        return partial(self._call, module, twin)

    def _call(self, module: nn.Module, twin: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """A part that fails, such as one that picks the keys to attend to, may not matter. So the run goes on."""
        if args and module in self._names and not compat.child_table(module) and not is_linear(module):
            with compat.without_dispatch_modes():
                if (labels := self._labels.of(args[0])) is not None:
                    earlier = [layer for layer, (first, _) in self._outputs.items() if first <= labels.max()]
                    self._passed[self._names[module]] = earlier[-1]
        try:
            if module not in self._closed or is_linear(module):
                return twin.forward(*args, **kwargs)
        except Exception as error:  # the model's code may raise anything for inputs that it doesn't expect
            self._note_failure(error)
        return next((torch.ones_like(each) for each in (*args, *kwargs.values()) if torch.is_tensor(each)), None)

    def _note_failure(self, error: BaseException) -> None:
        if self.failure is None:
            self.failure, self._ops = f"{type(error).__name__}: {error}".partition("\n")[0], self._labels.ops

    def _linear(self, layer: nn.Module, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        inputs, outputs = features_of(layer)
        with compat.without_dispatch_modes():
            # A slice of made-up tokens may be empty, as that of an image's which come before 512 of text.
            labels, shape = self._labels.of(input), (*(size or 1 for size in input.shape[:-1]), outputs)
            if labels is not None and input.shape[-1] != inputs:  # other inputs are made up, and may have any width
                raise RuntimeError(f"a linear layer with {inputs} input features got {input.shape[-1]}")
            self._labels.spend(math.prod(shape))
            if layer not in self._layers:
                self._labels.escape(input)
                return torch.ones(shape, dtype=torch.float32)
            if layer not in self._outputs:
                self._outputs[layer] = self._labels.count, self._labels.new(outputs)
            if labels is not None:
                labels = thinned(labels)
                self._inputs.setdefault(layer, []).append(labels.expand(*labels.shape[:-1], inputs).reshape(-1, inputs))
            return self._outputs[layer][1].expand(shape).clone()

    def _attention(self, module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        given = inspect.signature(nn.MultiheadAttention.forward).bind(module, *args, **kwargs).arguments
        with compat.without_dispatch_modes():
            self._labels.escape((args, kwargs))
            return torch.ones_like(given["query"]), torch.ones(1)

    def blocks(self) -> list[Block]:
        """No layer is in two of them. Attention comes first, and then the widest."""
        if not self._inputs:
            return []
        escaped = joined(self._labels.escaped)
        has_escaped = self._labels.spread(escaped, torch.zeros_like(escaped)) >= 0
        groups: list[tuple[list[nn.Module], set[nn.Module]]] = []  # rows, and the layers that they need all of
        for row in self._inputs:
            rows, sources = [row], set(self._reaches([row]))
            for other in [each for each in groups if each[1] & sources]:
                groups.remove(other)
                rows, sources = other[0] + rows, other[1] | sources
            groups.append((rows, sources))
        found = filter(None, (self._block(rows, has_escaped) for rows, _ in groups))
        return _disjoint(
            sorted(found, key=lambda each: (not each.head_size, not each.is_wide, len(each.rows), -each.width))
        )

    def _of(self, layer: nn.Module, by_label: Tensor) -> Tensor:
        start, values = self._outputs[layer]
        return by_label[start : start + len(values)]

    def _reaches(self, rows: list[nn.Module]) -> dict[nn.Module, Reach]:
        """Of the layers whose every feature these need."""
        labels = torch.cat([each for row in rows for each in self._inputs[row]])
        width = labels.shape[1]
        places, labels = torch.arange(width).repeat(len(labels)), labels.flatten()
        first, last = width - 1 - self._labels.spread(labels, width - 1 - places), self._labels.spread(labels, places)
        needed = [layer for layer in self._outputs if (self._of(layer, last) >= 0).all()]
        return {layer: Reach(self._of(layer, first), self._of(layer, last)) for layer in needed}

    def _block(self, rows: list[nn.Module], has_escaped: Tensor) -> Block | None:
        width, *others = {features_of(row)[0] for row in rows}
        if others or any((each < 0).all(0).any() for row in rows for each in self._inputs[row]):
            return None
        reaches = self._reaches(rows)
        columns = {layer: each for layer, each in reaches.items() if (each.last - each.first < width - 1).any()}
        if not columns or not reaches.keys().isdisjoint(rows):
            return None
        is_query = torch.zeros(self._labels.count + 1, dtype=torch.bool)
        is_query[joined(self._labels.queries)] = True
        sizes = joined([(each.last - each.first + 1)[self._of(layer, is_query)] for layer, each in columns.items()])
        # Attention may also return its weights or its keys.
        if not len(sizes) and any(self._of(layer, has_escaped).any() for layer in columns):
            return None
        return Block(
            {self._layers[layer]: each for layer, each in columns.items()},
            tuple(self._layers[layer] for layer in reaches if layer not in columns),
            tuple(self._layers[row] for row in rows),
            width,
            _units(columns.values(), width),
            int(sizes.min()) if len(sizes) else 0,
            (*(features_of(layer)[0] for layer in columns), *(features_of(row)[1] for row in rows)),
            {name: self._layers[layer] for name, layer in self._passed.items() if layer in reaches},
        )


def _units(reaches: Iterable[Reach], width: int) -> tuple[tuple[int, int], ...]:
    """The row layers' inputs may be cut wherever no feature is needed on both sides."""
    crossing = torch.zeros(width + 1, dtype=torch.int64)
    for each in reaches:
        crossing += (each.first + 1).bincount(minlength=width + 1) - (each.last + 1).bincount(minlength=width + 1)
    cuts = (crossing.cumsum(0) == 0).nonzero().flatten().tolist()
    return tuple((size, len(list(run))) for size, run in groupby(stop - start for start, stop in pairwise(cuts)))
