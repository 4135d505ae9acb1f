"""What a plan is, and how to read one: those that users write, and those that transformers ships with its models."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from sharded.models.planning.extras import lost_hooks
from sharded.models.planning.flow import join
from sharded.models.planning.trial import TriedBlock
from sharded.models.styles import Column, Experts, GatheredColumn, Norm, OwnVocab, Row, Style, Vocab, first_that_fits
from sharded.models.trust import is_transformers_model
from sharded.nn.layers import check_float

_OURS: dict[str, Style] = {each.name: each for each in (Column(), Row(), Vocab(), Norm(), Experts())}

# Transformers' names, by how they start. The first match counts. None leaves the module as it is: those styles only
# tell transformers' own tensor parallelism what a ShardedTensor knows by itself.
_THEIRS: dict[tuple[str, ...], Style | None] = {
    ("colwise_gather_output", "colwise_rep"): GatheredColumn(),
    ("colwise", "packed_colwise", "unit_colwise", "local_colwise"): Column(),
    ("rowwise", "packed_rowwise", "unit_rowwise", "local_rowwise", "local_packed_rowwise"): Row(),
    ("embedding_",): Vocab(),
    ("moe_", "ep_dispatch_experts"): Experts(),
    ("replicate", "sequence_parallel", "mla_", "all_reduce", "local", "gather", "grouped_gemm", "ep_router"): None,
}


@dataclass
class Plan:
    """Each key is a module's name."""

    styles: dict[str, Style] = field(default_factory=dict)
    local_blocks: list[TriedBlock] = field(default_factory=list)
    why_whole: dict[str, str] = field(default_factory=dict)  # for those of a module's weights that are not split

    def add(self, model: nn.Module, styles: dict[str, Style], *fallbacks: Style) -> bool:
        """Adds all of these styles, or if a module doesn't take its own or a fallback, none of them."""
        fitted = {}
        for name, style in styles.items():
            module = model.get_submodule(name)
            try:
                check_float(module)
            except ValueError as error:
                raise ValueError(f"{name} can't be made {style.name!r}: {error}") from None
            try:
                fitted[name] = first_that_fits(module, style, *fallbacks)
            except ValueError as error:
                why = f"its block has a layer that can't be split: {error}"
                self.why_whole |= dict.fromkeys(styles, why) | {name: str(error)}
                return False
        self.styles |= fitted
        return True


def matching(modules: Mapping[str, nn.Module], pattern: str) -> list[str]:
    """A pattern matches a module's whole name, or its end after a dot."""
    return [name for name in modules if name and (fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}"))]


def shipped_plan(model: nn.Module) -> dict[str, Style]:
    """The styles that the plans of the transformers models in `model` give to modules. Unknown ones are left out."""
    modules = dict(model.named_modules(remove_duplicate=False))
    entries = {
        join(name, pattern): kind
        for name, module in modules.items()
        if is_transformers_model(module)
        for pattern, kind in (getattr(module, "_tp_plan", None) or {}).items()
    }
    styles = {pattern: _their_style(kind) for pattern, kind in entries.items() if _is_theirs(kind)}
    return {name: style for pattern, style in styles.items() if style for name in matching(modules, pattern)}


def users_plan(model: nn.Module, plan: Any) -> tuple[dict[str, Style], set[str]]:
    """The style of each module that the plan names, and the modules that it names with transformers' styles."""
    if not isinstance(plan, Mapping) or not plan:
        raise ValueError(
            f"a plan maps patterns for module names to styles, such as {{'up': 'column'}}, but got {plan!r}"
        )
    modules = dict(model.named_modules(remove_duplicate=False))
    styles: dict[str, Style] = {}
    theirs: set[str] = set()
    for pattern, kind in plan.items():
        if not isinstance(pattern, str) or not isinstance(kind, str) or not (kind in _OURS or _is_theirs(kind)):
            raise ValueError(
                f"the plan maps {pattern!r} to {kind!r}, but must map a name to one of {list(_OURS)}, "
                "or to one of transformers' styles, such as 'colwise'"
            )
        names = matching(modules, pattern)
        # One of transformers' plans serves all models of a type, so it also names modules that this one lacks.
        if not names and kind in _OURS:
            raise ValueError(f"the plan's pattern {pattern!r} matches no module of {type(model).__name__}")
        for name in names:
            style = _OURS[kind] if kind in _OURS else _their_style(kind)
            if style is None:
                continue
            try:
                style = _fitted(modules[name], style, kind in _OURS)
            except ValueError as error:
                raise ValueError(f"{name} can't be made {kind!r}: {error}") from None
            if styles.setdefault(name, style) != style:
                raise ValueError(f"the plan makes {name} both {styles[name].name!r} and {style.name!r}")
            if kind not in _OURS:
                theirs.add(name)
    if not styles:
        raise ValueError(f"the plan splits no module of {type(model).__name__}; its patterns are {list(plan)}")
    return styles, theirs


def _fitted(module: nn.Module, style: Style, is_ours: bool) -> Style:
    if reason := lost_hooks(module):
        raise ValueError(reason)
    # Transformers also calls an embedding's split "rowwise" or "colwise".
    if isinstance(module, nn.Embedding) and (isinstance(style, Vocab) or not is_ours):
        return first_that_fits(module, Vocab(), OwnVocab())
    return first_that_fits(module, style)


def _is_theirs(kind: Any) -> bool:
    return isinstance(kind, str) and any(kind.startswith(starts) for starts in _THEIRS)


def _their_style(kind: str) -> Style | None:
    return next(style for starts, style in _THEIRS.items() if kind.startswith(starts))
