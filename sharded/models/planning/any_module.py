"""Works out a plan for modules that are not transformers', from the blocks that their code shows."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from itertools import pairwise
from typing import Any

from torch import nn

from sharded import compat
from sharded.comm import Group
from sharded.layout import Split
from sharded.layout.spans import end_to_end
from sharded.models.blocks.heads import by_head, shares
from sharded.models.planning.apart import apart
from sharded.models.planning.extras import has_own_code, lost_hooks
from sharded.models.planning.flow import Block, Flow, ancestors, features_of, is_linear, join
from sharded.models.planning.plans import Plan
from sharded.models.planning.stand_ins import Arguments, held_elsewhere, weights_at_rest
from sharded.models.styles import (
    Encoder,
    FusedColumn,
    GatheredColumn,
    Heads,
    Norm,
    NormAcrossHeads,
    OwnColumn,
    OwnHead,
    OwnRow,
    OwnVocab,
    PlainInputs,
    Row,
    Style,
    SummedRow,
    SummedVocab,
    Vocab,
)
from sharded.nn.probing import computes_linear

# Those of torch.nn.modules whose layers would gather a ShardedTensor, or refuse it.
_WHOLE_TENSOR_FILES = ("batchnorm", "conv", "fold", "instancenorm", "padding", "pooling", "rnn", "upsampling")


def add_any_modules(
    plan: Plan, model: nn.Module, names: Collection[str], group: Group, example: Arguments | None
) -> None:
    """Adds the styles of the modules that `names` has."""
    if names:
        with weights_at_rest(model):
            _Planner(plan, model, names, group, example).add_all()


def _is_stock_norm(module: nn.Module) -> bool:
    is_changed = lost_hooks(module) or compat.has_forward_hooks(module) or "forward" in vars(module)
    return type(module) in (nn.LayerNorm, nn.RMSNorm) and not is_changed


class _Planner:
    def __init__(
        self, plan: Plan, model: nn.Module, names: Collection[str], group: Group, example: Arguments | None
    ) -> None:
        self._plan, self._model, self._group = plan, model, group
        self._modules: dict[str, Any] = {name: model.get_submodule(name) for name in names}
        self._flow = Flow.of(model, names, example)
        self._names_of: dict[nn.Module, list[str]] = {}
        for name, module in self._modules.items():
            self._names_of.setdefault(module, []).append(name)
        self._inside = {self._modules[name] for block in self._flow.blocks for name in block.inside}
        self._held = held_elsewhere(model)
        self._are_products: dict[tuple, bool] = {}
        self._norms = self._find_norms()
        self._pending_widths: set[int] = set()

    def add_all(self) -> None:
        self._add_vocabularies()
        self._add_blocks()
        self._add_torchs_attention()
        for name, (width, is_fused) in self._norms.items():
            if width in self._pending_widths and (is_fused or has_own_code(self._modules[name])):
                self._add({name: Norm() if is_fused else PlainInputs()})
        if self._pending_widths:
            self._shield_torchs_layers()
        for name, module in self._modules.items():
            self._plan.why_whole.setdefault(name, self._why_whole(name, module))

    def _why_whole(self, name: str, module: nn.Module) -> str:
        tried = {each: self._flow.has_failed[each] for each in ancestors(name) if each in self._flow.has_failed}
        if not (tried and all(tried.values()) and is_linear(module)):
            return "not a projection of an attention or MLP block"
        return f"{type(self._modules[max(tried, key=len)]).__name__} didn't run on made-up inputs; pass example_inputs="

    def _add(self, styles: dict[str, Style], *fallbacks: Style) -> bool:
        """A module gets its style under each of its names."""
        every = {alias: style for name, style in styles.items() for alias in self._names_of[self._modules[name]]}
        modules = [self._modules[name] for name in styles]
        if any(id(each) in self._held for module in modules for each in (module, *module.parameters(recurse=False))):
            self._plan.why_whole |= dict.fromkeys(styles, "a list or a function of the model would keep the old layer")
            return False
        for module, style in zip(modules, styles.values(), strict=True):
            if why := lost_hooks(module) or (type(style) in (OwnColumn, OwnRow) and self._why_no_product(module)):
                self._plan.why_whole |= dict.fromkeys(styles, why)
                return False
        return self._plan.styles.keys().isdisjoint(every) and self._plan.add(self._model, every, *fallbacks)

    def _why_no_product(self, layer: nn.Module) -> str | None:
        """Other code, such as a quantiser's, might gather the weight at each call."""
        switches = [each for each in vars(layer).items() if type(each[1]) is bool]
        key = type(layer), *switches, *map(type, layer.children()), *dict(layer.named_buffers())
        if key not in self._are_products:
            # Its gradients don't matter, and autograd may refuse to run after a fork.
            self._are_products[key] = apart(partial(computes_linear, with_gradients=False), layer)
        return None if self._are_products[key] else f"{type(layer).__name__} computes more than a product"

    def _find_norms(self) -> dict[str, tuple[int, bool]]:
        """The norms of whole tokens, with their widths, and whether they are to be fused with the sum before them."""
        found: dict[str, tuple[int, bool]] = {}
        for name, module in self._modules.items():
            weight = getattr(module, "weight", None)
            shape = getattr(module, "normalized_shape", getattr(weight, "shape", ()))
            is_leaf = name and not [*module.children(), *module.buffers()] and module not in self._inside
            if not is_leaf or not isinstance(shape, tuple) or len(shape) != 1:
                continue
            # One without a weight is modulated as a rule, and the sum before it goes through a gate.
            found[name] = shape[0], weight is not None and _is_stock_norm(module)
        return found

    def _may_stay_pending(self, layer: str, width: int) -> bool:
        """A sum waits only in a layer whose norms all reduce it. Elsewhere, each of its users might communicate."""
        fused = [each[1] for name, each in self._norms.items() if each[0] == width and layer in ancestors(name)]
        if fused and all(fused):
            self._pending_widths.add(width)
        return bool(fused) and all(fused)

    def _row(self, name: str, block: str, features: Split) -> Style:
        lists = nn.ModuleList, nn.Sequential
        layers = (
            each for parent, each in pairwise([*ancestors(block), block]) if isinstance(self._modules[parent], lists)
        )
        layer = max(layers, key=len, default="")
        may_wait = self._may_stay_pending(layer, features_of(self._modules[name])[1])
        if has_own_code(self._modules[name]):
            return OwnRow(features, is_summed=not may_wait)
        return Row(features) if may_wait else SummedRow(features)

    def _column(self, name: str, features: Split) -> Style:
        return OwnColumn(features) if has_own_code(self._modules[name]) else FusedColumn(features)

    def _add_blocks(self) -> None:
        has_wide_mlp = any(each.is_wide and not each.head_size for each in self._flow.blocks)
        for block in self._flow.blocks:
            # Beside an MLP that widens, a narrow one is a side branch, such as the embedding of a time step.
            if block.is_bottleneck or (has_wide_mlp and not block.is_wide):
                self._plan.why_whole |= dict.fromkeys(block.layers, "its block is too narrow to be worth a collective")
            elif not block.can_be_cut:
                self._plan.why_whole |= dict.fromkeys(block.layers, "all heads or features of its block need it")
            else:
                self._add_block(block)

    def _add_block(self, block: Block) -> None:
        features = block.row_split(self._group.size)
        columns = {name: each.split_for(features.held) for name, each in block.columns.items()}
        rows: dict[str, Style] = {name: self._row(name, block.holder, features) for name in block.rows}
        if not self._add(rows | {name: self._column(name, split) for name, split in columns.items()}):
            return
        self._plan.why_whole |= dict.fromkeys(block.shared, "all heads or features of its block need it")
        for name, layer in block.inside.items():
            split, module = columns.get(layer), self._modules[name]
            if split and getattr(module, "normalized_shape", None) == (split.length,) and not split.segments:
                self._add({name: NormAcrossHeads(split)})

    def _add_torchs_attention(self) -> None:
        for name, module in self._modules.items():
            if isinstance(module, nn.MultiheadAttention):
                features = by_head(end_to_end(shares(module.num_heads, self._group.size)), module.head_dim)
                row = join(name, "out_proj")
                self._add({name: Heads(features), row: self._row(row, name, features)})
        for name, module in self._modules.items():
            if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
                self._add({name: Encoder()})

    def _add_vocabularies(self) -> None:
        """A table is a vocabulary if a head scores its rows. Without such a one, the longest may be."""
        paired = {self._modules[name] for block in self._flow.blocks for name in block.layers}
        tables = {name: each for name, each in self._modules.items() if isinstance(each, nn.Embedding) and name}
        sizes = {(each.embedding_dim, each.num_embeddings) for each in tables.values()}
        heads = {
            name: features_of(each)
            for name, each in self._modules.items()
            if isinstance(each, nn.Linear) and each not in paired and features_of(each) in sizes
        }
        longest = max((each.num_embeddings for each in tables.values()), default=0)
        for name, table in tables.items():
            width, length = table.embedding_dim, table.num_embeddings
            if (width, length) in heads.values() or (
                not heads and length == longest > width and not self._is_listed(name)
            ):
                style = Vocab() if self._may_stay_pending("", width) else SummedVocab()
                self._add({name: OwnVocab() if has_own_code(table) else style}, OwnVocab())
            else:
                self._plan.why_whole[name] = "a small table, such as that of positions"
        for name in heads:
            self._add({name: OwnHead() if has_own_code(self._modules[name]) else GatheredColumn()}, OwnHead())

    def _is_listed(self, name: str) -> bool:
        return any(isinstance(self._modules[each], nn.ModuleList) for each in ancestors(name))

    def _shield_torchs_layers(self) -> None:
        """Convolutions, recurrent layers and their like get plain tensors."""
        for name, module in self._modules.items():
            is_torchs = any(
                each.__module__.removeprefix("torch.nn.modules.") in _WHOLE_TENSOR_FILES
                for each in type(module).__mro__
            )
            is_whole = is_torchs or isinstance(module, nn.MultiheadAttention)
            if is_whole and name not in self._plan.styles and module not in self._inside:
                self._plan.styles[name] = PlainInputs()
