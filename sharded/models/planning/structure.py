"""Finds a model's attention and MLP blocks, and lists the ways in which each could be split.

All of this is a guess from names and shapes. A poor guess costs communication, and never changes a result.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from sharded.comm import Group
from sharded.layout import Split
from sharded.layout.spans import end_to_end
from sharded.models import families
from sharded.models.blocks.heads import Heads, by_head, shares
from sharded.models.families import first_count
from sharded.models.planning.flow import features_of, is_linear, join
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

    def pairing(self, name: str) -> Pairing | None:
        module = self._modules[name]
        if not self.linears(name) or families.ROUTER.search(type(module).__name__):
            return None
        return self._attention(name) or self._feed_forward(name)

    def _beside(self, name: str) -> Linear | None:
        """BERT and its kin keep the row layer in the next module, which they call `output`."""
        parent, _, attribute = name.rpartition(".")
        linears = self.linears(join(parent, "output"))
        return linears[0] if len(linears) == 1 and attribute != "output" else None

    def _attention(self, name: str) -> Pairing | None:
        module, linears = self._modules[name], self.linears(name)
        is_named = any(each.is_named(families.FUSED_QKV) or each.is_named(families.KEY_OR_VALUE) for each in linears)
        has_heads = first_count(module, families.HEAD_COUNTS + families.HEAD_SIZES)
        if not is_named and not (has_heads and is_attention(module)):
            return None
        block, row = name, _row_among(linears)
        if row is None and (row := self._beside(name)):
            block = name.rpartition(".")[0]
        if row is None and not is_named and len(linears) > 1:
            row = linears[-1]
        count = row and _head_count(module, row)
        if not row or not count:
            return None
        roles = _roles([each for each in linears if each is not row], row, count, is_named)
        kv_count = _kv_head_count(module, roles, row, count)
        heads_in = {"queries": count, "keys": kv_count, "fused": count + 2 * kv_count}
        sizes = {
            each: each.outputs // heads_in[role] for each, role in roles.items() if not each.outputs % heads_in[role]
        }
        if not sizes or count % kv_count:
            return None

        splits = []
        for heads in Heads.deals(count, kv_count, self._group.size):
            for fused in (heads.fused_by_kind, heads.fused_by_group)[: 1 + ("fused" in roles.values())]:
                columns = {
                    each.name: fused(size) if roles[each] == "fused" else by_head(getattr(heads, roles[each]), size)
                    for each, size in sizes.items()
                }
                splits.append(LocalSplit(columns, by_head(heads.owned, row.inputs // count), heads))

        # ShardedTensors can't repeat a KV head, so each group stays on one rank. A single KV head stays whole.
        groups = kv_count if kv_count > 1 else count
        spans = end_to_end(shares(groups, self._group.size))
        styles: dict[str, Style] = {row.name: Row(by_head(spans, row.inputs // groups))}
        needs_whole_tensors = not families.OPS_ON_WHOLE_TENSORS.isdisjoint(names_in_code(type(module)))
        for each in sizes:
            if roles[each] == "fused" or needs_whole_tensors:
                styles[each.name] = GatheredColumn()
            elif roles[each] == "queries" or kv_count > 1:
                styles[each.name] = Column(by_head(spans, each.outputs // groups))
        # Cross-attention reads its cache directly, so that has to hold ShardedTensors.
        is_cross = getattr(module, "is_cross_attention", False) or families.CROSS_ATTENTION.search(name)
        return Pairing(block, name, row.name, [] if is_cross else splits, styles)

    def _feed_forward(self, name: str) -> Pairing | None:
        linears = self.linears(name)
        block, row = name, _row_among(linears[1:]) or linears[-1]
        if len(linears) == 1 and (beside := self._beside(name)):
            block, row = name.rpartition(".")[0], beside
        # A layer with twice the outputs is a fused gate and up.
        parts = {each: each.outputs // row.inputs for each in linears if each.outputs in (row.inputs, 2 * row.inputs)}
        parts = {each: count for each, count in parts.items() if each is not row and each.inputs == row.outputs}
        is_known = row.hint or families.FEED_FORWARD.search(type(self._modules[name]).__name__)
        if not parts or not (is_known or row.inputs > row.outputs):  # a bottleneck is not worth a collective
            return None
        unit = unit_of(self._group, cast(Tensor, self._modules[row.name].weight), row.inputs)
        columns = {each.name: even_split(self._group, each.outputs, count, unit) for each, count in parts.items()}
        features = even_split(self._group, row.inputs, unit=unit)
        splits = [LocalSplit(columns, features)]
        if 2 in parts.values():  # gate and up may also take turns
            splits.append(
                LocalSplit({each.name: by_head(list(features.spans), count) for each, count in parts.items()}, features)
            )
        styles: dict[str, Style] = {column: Column(split) for column, split in columns.items()}
        return Pairing(block, name, row.name, splits, styles | {row.name: Row()})


def _row_among(linears: list[Linear]) -> Linear | None:
    """The last one that is named like an output layer, or else that transformers' plan makes a row layer."""
    named = [each for each in linears if each.is_named(families.OUTPUT)]
    named = [each for each in named if not each.is_named(families.QUERY_OR_GATE)]
    hinted = [each for each in linears if isinstance(each.hint, Row)]
    return next(reversed([each for each in named if each in hinted] or named or hinted), None)


def _head_count(module: nn.Module, row: Linear) -> int | None:
    size = first_count(module, families.HEAD_SIZES)
    counts = (
        first_count(module, families.HEAD_COUNTS),
        size and not row.inputs % size and row.inputs // size,
        first_count(getattr(module, "config", None), families.HEAD_COUNTS),
    )
    return next((count for count in counts if count and not row.inputs % count), None)


def _roles(linears: list[Linear], row: Linear, count: int, is_named: bool) -> dict[Linear, str]:
    """Which heads each column layer computes: "queries", "keys" (or values), or "fused" for all three."""
    roles = {}
    for each in linears:
        if each.is_named(families.LATENT):
            continue
        if each.is_named(families.FUSED_QKV):
            roles[each] = "fused"
        elif each.is_named(families.KEY_OR_VALUE):
            roles[each] = "keys"
        elif each.is_named(families.QUERY_OR_GATE) or (is_named and type(each.hint) is Column):
            roles[each] = "queries"
        elif not is_named and not each.outputs % (row.inputs // count):
            roles[each] = "fused" if len(linears) == 1 else "queries" if each.outputs >= row.inputs else "keys"
    return roles


def _kv_head_count(module: nn.Module, roles: dict[Linear, str], row: Linear, count: int) -> int:
    if group := first_count(module, ("num_key_value_groups",)):
        return max(count // group, 1)
    if stated := first_count(module, families.KV_HEAD_COUNTS):
        return stated
    size = row.inputs // count
    by_width = [each.outputs // size for each, role in roles.items() if role == "keys"]
    by_width += [(each.outputs // size - count) // 2 for each, role in roles.items() if role == "fused"]
    return min((each for each in by_width if each > 0 and not count % each), default=count)
