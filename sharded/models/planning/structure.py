"""Finds a transformers model's attention and MLP blocks, and lists the ways in which each could be split.

All of this is a guess, from the flow of data or else from shapes. A poor guess only costs communication.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from sharded.comm import Group
from sharded.layout import Split
from sharded.models import families
from sharded.models.blocks.heads import Heads, by_head
from sharded.models.families import first_count
from sharded.models.planning.flow import Block, Flow, Reach, ancestors, features_of, holder_of, is_linear, join
from sharded.models.styles import Column, GatheredColumn, Row, Style
from sharded.models.trust import names_in_code
from sharded.nn.splits import even_split
from sharded.nn.weights import unit_of


class Linear(NamedTuple):
    name: str  # in the model
    inputs: int
    outputs: int
    hint: Style | None  # from transformers' plan

    def is_named(self, pattern: Any) -> bool:
        return bool(pattern.fullmatch(self.name.rpartition(".")[2].lower()))


class LocalSplit(NamedTuple):
    """How a block would be split if its code ran on each rank's own features."""

    columns: dict[str, Split]
    row: Split
    heads: Heads | None = None


class Pairing(NamedTuple):
    """Column layers, and the row layer that their results flow into."""

    block: str  # the smallest module that holds them all
    owner: str  # the module that holds the column layers
    row: str
    local_splits: list[LocalSplit]  # the best first
    sharded_styles: dict[str, Style]  # for a block whose code has to get ShardedTensors


def is_attention(module: nn.Module) -> bool:
    name = type(module).__name__
    return bool(families.ATTENTION.search(name)) and "Layer" not in name


class Structure:
    """`hints` has the styles of transformers' own plan, by module name."""

    def __init__(self, model: nn.Module, hints: Mapping[str, Style], group: Group) -> None:
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._hints, self._group = hints, group

    def linears(self, name: str) -> list[Linear]:
        """The module's children that are linear layers. There are none if there is no such module."""
        found = []
        for attribute, child in self._modules.get(name, nn.Module()).named_children():
            if is_linear(child):
                found.append(Linear(join(name, attribute), *features_of(child), self._hints.get(join(name, attribute))))
        return found

    def is_mixer(self, name: str) -> bool:
        """Whether it is a state-space, convolution or linear-attention layer, whose code needs whole tensors."""
        module = self._modules[name]
        if is_attention(module) and families.ATTENTION_ON_WHOLE_TENSORS.search(type(module).__name__):
            return True
        parts = module.modules() if is_attention(module) else module.children()
        return any(isinstance(each, families.CONVOLUTIONS) for each in parts) or hasattr(module, families.DECAY_RATES)

    def is_router(self, name: str) -> bool:
        return bool(families.ROUTER.search(type(self._modules[name]).__name__))

    def reads_its_weights(self, name: str) -> bool:
        """Whether it hands its layers' weights to torch's fused attention, which would gather them."""
        module = self._modules[name]
        if isinstance(module, nn.TransformerEncoderLayer):
            return True
        return is_attention(module) and "multi_head_attention_forward" in names_in_code(type(module))

    def mixer(self, name: str) -> dict[str, Style]:
        """Splits the large projections into and out of a mixer, which hold most of its weights."""
        linears = self.linears(name)
        row = _row_among(linears)
        if row is None:
            return {}
        columns = [each for each in linears if each is not row and each.outputs >= each.inputs == row.outputs]
        return {each.name: GatheredColumn() for each in columns} | {row.name: Row()}

    def pairings(self, names: Collection[str]) -> list[Pairing]:
        """Those of the blocks inside these modules, in the modules' order."""
        closed = {name for name in names if self.reads_its_weights(name) or self.is_mixer(name) or self.is_router(name)}
        # Beside its convolutions, a layer may have ordinary blocks.
        beside = {name for name in names if len(self.linears(name)) > 1 and self.is_mixer(name.rpartition(".")[0])}
        names = [
            name for name in names if name not in closed and (name in beside or name.rpartition(".")[0] not in closed)
        ]
        flow = Flow.of(self._modules[""], names)
        pairings = list(filter(None, map(self._pairing, flow.blocks)))
        taken = {name for each in pairings for name in each.sharded_styles}
        holders = {name.rpartition(".")[0] for name in closed}
        for name in names:
            has_failed = name in holders or any(map(flow.has_failed.get, [name, *ancestors(name)[-2:]]))
            block = (has_failed or is_attention(self._modules[name])) and self._by_shapes(name, taken)
            if block and (pairing := self._pairing(block)):
                pairings.append(pairing)
                taken.update(block.layers)
        places = {name: place for place, name in enumerate(self._modules)}
        return sorted(pairings, key=lambda each: places[each.owner])

    def _by_shapes(self, name: str, taken: set[str]) -> Block | None:
        """For code that could not be followed, such as attention over windows of a fixed size."""
        module, linears = self._modules[name], [each for each in self.linears(name) if each.name not in taken]
        parent, _, attribute = name.rpartition(".")
        if attribute != "output":  # BERT and its kin keep the row layer in the next module
            linears += [each for each in self.linears(join(parent, "output")) if linears and each.name not in taken]
        row = _row_among(linears[1:]) or (linears[-1] if linears and not is_attention(module) else None)
        if row is None:
            return None
        width = count = row.inputs
        columns = [each for each in linears if each is not row and not each.outputs % width]
        columns = [each for each in columns if type(self._modules[each.name]) is type(self._modules[row.name])]
        if is_attention(module):
            owners = module, getattr(module, "config", None)
            count = next(filter(None, (first_count(each, families.HEAD_COUNTS) for each in owners)), 0)
        if not columns or not count or width % count:
            return None
        size = unit = width // count
        reaches = {each.name: Reach.of_heads(each.outputs, size, size, width) for each in columns}
        for each in linears if is_attention(module) else ():  # keys and values may have fewer heads
            if each.inputs == row.outputs and size < each.outputs < width and not width % each.outputs:
                unit = size * width // each.outputs
                reaches[each.name] = Reach.of_heads(each.outputs, size, unit, width)
        outer = row.outputs, *(each.inputs for each in columns)
        return Block(reaches, (), (row.name,), width, ((unit, width // unit),), size if size > 1 else 0, outer, {})

    def _pairing(self, block: Block) -> Pairing | None:
        return self._attention(block) if block.head_size else self._feed_forward(block)

    def _attention(self, block: Block) -> Pairing | None:
        (size, groups), *others = block.units
        if others or len(block.rows) > 1 or size % block.head_size:
            return None
        (row,), owner, ranks = block.rows, holder_of(block.columns), self._group.size
        module = self._modules[owner]
        group = first_count(module, ("num_key_value_groups",)) or 1
        if len(block.layers) == 2 and size == block.head_size and not groups % group and groups > group:
            groups //= group  # it reads another layer's keys and values, which lie by group
            block = replace(block, units=((size * group, groups),))
        splits = []
        for heads in Heads.deals(block.width // block.head_size, 1 if block.shared else groups, ranks):
            queries = by_head(heads.queries, block.head_size).held
            columns = {name: each.split_for(queries) for name, each in block.columns.items()}
            columns |= {name: by_head([(0, features_of(self._modules[name])[1])] * ranks) for name in block.shared}
            splits.append(LocalSplit(columns, by_head(heads.owned, block.head_size), heads))

        # ShardedTensors can't repeat a KV head, so each group stays on one rank. A single KV head stays whole.
        features = block.row_split(ranks) if block.can_be_cut else splits[0].row
        styles: dict[str, Style] = {row: Row(features)}
        needs_whole_tensors = not families.OPS_ON_WHOLE_TENSORS.isdisjoint(names_in_code(type(module)))
        for name, each in block.columns.items():
            is_fused = len(block.columns) + len(block.shared) == 1 and len(each.first) > block.width
            styles[name] = (
                GatheredColumn() if is_fused or needs_whole_tensors else Column(each.split_for(features.held))
            )
        # Cross-attention reads its cache directly, so that has to hold ShardedTensors.
        is_cross = getattr(module, "is_cross_attention", False) or families.CROSS_ATTENTION.search(owner)
        return Pairing(block.holder, owner, row, [] if is_cross or not self.linears(owner) else splits, styles)

    def _feed_forward(self, block: Block) -> Pairing | None:
        row, *others = block.rows
        inputs = block.width
        if others or block.units != ((1, inputs),) or len(set(block.outer_widths)) > 1:
            return None
        if block.is_bottleneck and row not in self._hints:  # which is not worth a collective
            return None
        unit = unit_of(self._group, cast(Tensor, self._modules[row].weight), inputs)
        features, owner = even_split(self._group, inputs, unit=unit), holder_of(block.columns)
        columns = {name: each.split_for(features.held) for name, each in block.columns.items()}
        styles: dict[str, Style] = {name: Column(split) for name, split in columns.items()}
        splits = [LocalSplit(columns, features)] if self.linears(owner) else []
        return Pairing(block.holder, owner, row, splits, styles | {row: Row()})


def _row_among(linears: list[Linear]) -> Linear | None:
    """The last one that is named like an output layer, or else that transformers' plan makes a row layer."""
    named = [each for each in linears if each.is_named(families.OUTPUT)]
    hinted = [each for each in linears if isinstance(each.hint, Row)]
    return next(reversed([each for each in named if each in hinted] or named or hinted), None)
