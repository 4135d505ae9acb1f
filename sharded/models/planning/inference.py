"""Works out a plan for any transformers model, from transformers' own plan and from the model's structure."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from torch import nn

from sharded.comm import Group
from sharded.models import families
from sharded.models.blocks import experts
from sharded.models.planning import trial
from sharded.models.planning.any_module import add_any_modules
from sharded.models.planning.flow import ancestors, facts_of, features_of, is_linear, join
from sharded.models.planning.plans import Plan, shipped_plan
from sharded.models.planning.stand_ins import Arguments
from sharded.models.planning.structure import Pairing, Structure, is_attention
from sharded.models.styles import (
    Column,
    Experts,
    GatedSharedExpert,
    GatheredColumn,
    Norm,
    OwnHead,
    OwnVocab,
    PlainInputs,
    Router,
    Row,
    Style,
    Vocab,
    first_that_fits,
)
from sharded.models.trust import is_transformers_model, names_in_code, runs_trusted_code


def infer_plan(model: nn.Module, group: Group, example: Arguments | None = None) -> Plan:
    plan = _Inference(model, group).plan()
    others = [name for name, _ in model.named_modules(remove_duplicate=False) if name not in plan.why_whole]
    add_any_modules(plan, model, others, group, example)
    return plan


def sharded_styles(model: nn.Module, group: Group) -> dict[str, Style]:
    """The styles that keep heads whole in blocks whose code gets ShardedTensors."""
    pairings = _Inference(model, group).pairings()
    return {name: style for pairing in pairings for name, style in pairing.sharded_styles.items()}


class _Inference:
    def __init__(self, model: nn.Module, group: Group) -> None:
        self._model = model
        modules = dict(model.named_modules(remove_duplicate=False))
        roots = {name for name, each in modules.items() if is_transformers_model(each)}
        if not roots and getattr(getattr(model, "config", None), "model_type", None):
            roots = {""}
        self._roots = [modules[name] for name in sorted(roots)]
        self._modules = {name: each for name, each in modules.items() if not roots.isdisjoint([name, *ancestors(name)])}
        # Blocks are looked for in lists of layers only. Poolers and classifiers are too small to be worth it.
        stacks = {name for name, each in self._modules.items() if isinstance(each, nn.ModuleList)}
        self._in_layers = [name for name in self._modules if not stacks.isdisjoint(ancestors(name))]
        self._hints = shipped_plan(model)
        self._structure = Structure(model, self._hints, group)
        self._plan = Plan()

    def plan(self) -> Plan:
        pairings = self.pairings()
        self._add_blocks(pairings)
        self._add_experts()
        self._add_routers()
        self._add_mixers()
        self._add_vocabularies()
        self._add_other_linears(pairings)
        self._add_norms(pairings)
        self._shield_convolutions()
        self._plan.why_whole = {name: self._why_whole(name) for name in self._modules}
        return self._plan

    def _why_whole(self, name: str) -> str:
        reasons = (self._plan.why_whole.get(each) for each in (name, *reversed(ancestors(name))))
        return next(filter(None, reasons), "not a projection of an attention, MLP or expert block")

    def pairings(self) -> list[Pairing]:
        return self._structure.pairings(self._in_layers)

    def _add(self, styles: dict[str, Style], *fallbacks: Style) -> bool:
        return self._plan.add(self._model, styles, *fallbacks)

    def _add_blocks(self, pairings: list[Pairing]) -> None:
        pairings = [each for each in pairings if self._add(each.sharded_styles)]
        holders = {name for each in pairings for name in ancestors(each.block)}
        holders |= {name for each in self._in_layers if self._is_split_otherwise(each) for name in ancestors(each)}
        verdicts: dict[tuple, tuple[int, trial.Findings] | None] = {}
        blocks, failed = [], set()
        for pairing in pairings:
            module, findings = self._modules[pairing.block], None
            if pairing.local_splits and all(map(runs_trusted_code, module.modules())):
                findings = _tried_once(module, pairing, pairing.block in holders, verdicts)
            if findings:
                blocks.append(trial.TriedBlock(pairing, findings, pairing.block in holders))
            elif pairing.local_splits:
                failed.add(type(module))
        # A layer that failed may read another layer's cache, and would take its local heads for all heads.
        reads_caches = any({"layers", "keys"} <= names_in_code(kind) for kind in failed)
        for block in blocks:
            split = block.findings.split
            if block.findings.cached_heads and (reads_caches or type(self._modules[block.pairing.block]) in failed):
                continue
            if self._add({name: Column(features) for name, features in split.columns.items()}):
                self._plan.styles[block.pairing.row] = Row(split.row)
                self._plan.local_blocks.append(block)
        for name in self._bare_blocks(pairings):
            self._plan.why_whole.setdefault(name, "all heads or features of its block need it")

    def _is_split_otherwise(self, name: str) -> bool:
        return _stacks_experts(self._modules[name]) or self._structure.is_mixer(name)

    def _add_experts(self) -> None:
        added: set[str] = set()
        for name in self._in_layers:
            if _stacks_experts(self._modules[name]) and added.isdisjoint(ancestors(name)):
                added.add(name)
                self._add({name: Experts()})
        for parent in dict.fromkeys(name.rpartition(".")[0] for name in sorted(added)):
            for attribute, _ in self._modules[parent].named_children():
                if "gate" in attribute or "router" in attribute:
                    self._plan.why_whole.setdefault(join(parent, attribute), "every rank routes all tokens")
            has_gate = any(each.outputs == 1 for each in self._structure.linears(parent))
            if has_gate and runs_trusted_code(self._modules[parent]):
                self._add({parent: GatedSharedExpert()})

    def _add_routers(self) -> None:
        for name in self._in_layers:
            module, siblings = self._modules[name], self._modules[name.rpartition(".")[0]].children()
            is_router = self._structure.is_router(name) and list(module.parameters())
            if is_router and not any(_stacks_experts(each) and experts.is_routed(each) for each in siblings):
                self._plan.styles.setdefault(name, Router())
                self._plan.why_whole.setdefault(name, "every rank routes all tokens")

    def _add_mixers(self) -> None:
        for name in self._in_layers:
            if self._structure.is_mixer(name) and (styles := self._structure.mixer(name)) and self._add(styles):
                self._plan.why_whole[name] = "its layer's convolution, scan or attention runs whole on every rank"

    def _shield_convolutions(self) -> None:
        """Convolutions and pooling get plain tensors, and so does a wrapper that may read a convolution's weight."""
        for name, module in self._modules.items():
            leaves = [each for each in module.modules() if list(each.parameters(recurse=False))]
            is_convolution = len(leaves) == 1 and isinstance(leaves[0], families.CONVOLUTIONS)
            if (is_convolution or type(module).__module__ == nn.AvgPool1d.__module__) and name not in self._plan.styles:
                self._plan.styles[name] = PlainInputs()
                self._plan.why_whole.setdefault(name, "a convolution")

    def _add_vocabularies(self) -> None:
        sizes = {size for root in self._roots for size in _vocabulary_sizes(root.config)}
        named = {_named_by(root, f"get_{side}_embeddings") for root in self._roots for side in ("input", "output")}
        tables, in_layers = set(), set(self._in_layers)
        for name, module in self._modules.items():
            if isinstance(module, nn.Embedding):
                is_vocabulary = module.num_embeddings in sizes and "pos" not in name and "wpe" not in name
                if not (module in named or is_vocabulary or name in self._hints):
                    self._plan.why_whole[name] = "a small table, such as that of positions"
                elif self._add({name: Vocab()}, OwnVocab()):
                    tables.add(module.weight)
        for name, module in self._modules.items():
            is_head = isinstance(module, nn.Linear) and name not in in_layers
            if is_head and (module in named or module.weight in tables or module.out_features in sizes):
                self._add({name: GatheredColumn()}, OwnHead())

    def _add_other_linears(self, pairings: list[Pairing]) -> None:
        """Nothing is known of the code around these layers, so it gets a plain tensor or a pending sum."""
        in_layers = set(self._in_layers)
        settled = self._bare_blocks(pairings) | self._plan.why_whole.keys()
        for name, module in self._modules.items():
            if name in self._plan.styles or name in self._plan.why_whole or not is_linear(module):
                continue
            hint, is_loose = self._hints.get(name), settled.isdisjoint(ancestors(name))
            if isinstance(hint, Row) and is_loose:
                self._add({name: Row()})
            elif isinstance(hint, GatheredColumn) or (
                is_loose and (hint or (name in in_layers and self._is_large(name)))
            ):
                self._add({name: GatheredColumn()})

    def _is_large(self, name: str) -> bool:
        """Whether a layer is about as large as an attention's projection, and so worth a collective."""
        owners = [self._model.get_submodule(each) for each in ancestors(name)]
        if self._structure.reads_its_weights(name.rpartition(".")[0]):
            return False
        widths = [getattr(getattr(each, "config", None), "hidden_size", None) for each in owners]
        width = next((each for each in reversed(widths) if isinstance(each, int)), None)
        return width is not None and 2 * min(features_of(self._modules[name])) >= width

    def _bare_blocks(self, pairings: list[Pairing]) -> set[str]:
        """The modules that are one attention or MLP. Some models put an MLP's layers beside the attention instead."""
        owners = {each.owner: self._modules[each.owner] for each in pairings}
        return {name for name, owner in owners.items() if not any(map(is_attention, owner.children()))}

    def _add_norms(self, pairings: list[Pairing]) -> None:
        owners = self._bare_blocks(pairings)
        of_experts = {name for name, style in self._plan.styles.items() if isinstance(style, Experts)}
        for name, module in self._modules.items():
            if "norm" not in type(module).__name__.lower() or not of_experts.isdisjoint(ancestors(name)):
                continue
            parent, _, attribute = name.rpartition(".")
            only_added = attribute.startswith("post") and hasattr(self._modules[parent], families.SANDWICH_NORM)
            with suppress(ValueError):  # a norm of another kind runs its own code
                self._plan.styles[name] = first_that_fits(module, Norm(gather=not only_added and parent not in owners))


def _tried_once(module: nn.Module, pairing: Pairing, holds_blocks: bool, verdicts: dict) -> trial.Findings | None:
    """Layers that differ only in their index share a trial."""
    key = pairing.row.removeprefix(pairing.block), holds_blocks, *map(facts_of, module.modules())
    if key not in verdicts:
        findings = trial.first_that_passes(module, pairing, holds_blocks)
        verdicts[key] = findings and (pairing.local_splits.index(findings.split), findings)
    if verdicts[key] is None:
        return None
    index, findings = verdicts[key]
    return findings._replace(split=pairing.local_splits[index])


def _stacks_experts(module: nn.Module) -> bool:
    if "Expert" not in type(module).__name__ and not hasattr(module, "num_experts"):
        return False
    if any(each.ndim == 3 for each in module.parameters(recurse=False)):
        return True
    return experts.is_routed(module) and not any(map(is_linear, module.modules()))


def _vocabulary_sizes(config: Any) -> list[int]:
    names = [name for name in dir(config) if "vocab_size" in name and not name.startswith("type_")]
    return [size for name in names if isinstance(size := getattr(config, name, None), int)]


def _named_by(model: nn.Module, getter: str) -> nn.Module | None:
    try:
        module = getattr(model, getter)()
    except (AttributeError, NotImplementedError):  # how a model says that it has none
        return None
    return module if isinstance(module, nn.Module) else None
