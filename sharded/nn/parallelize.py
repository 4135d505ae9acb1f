"""Replaces a model's layers with parallel ones, as a plan says."""

import hashlib
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeVar

from torch import nn
from torch.distributed import ProcessGroup

from sharded.layout import Split
from sharded.nn import boundary
from sharded.nn.families import Family, Style, family_of
from sharded.nn.layers import ColumnParallelLinear, ParallelLayer, RowParallelLinear, VocabParallelEmbedding
from sharded.nn.norms import LayerNorm, RMSNorm
from sharded.nn.weights import Weights

Model = TypeVar("Model", bound=nn.Module)

_LAYERS: dict[str, type[ParallelLayer]] = {
    "column": ColumnParallelLinear,
    "row": RowParallelLinear,
    "vocab": VocabParallelEmbedding,
    "norm": RMSNorm,
}


def parallelize(
    model: Model, plan: Mapping[str, str] | None = None, *, process_group: ProcessGroup | None = None
) -> Model:
    """Splits `model` over the ranks in place, with rank 0's weights, and returns it.

    `plan` maps patterns for module names, such as "blocks.*.up", to "column", "row", "vocab" or "norm". Without
    one, the model must be of a known family. The model still takes and returns plain tensors.
    """
    weights = Weights(process_group)

    def check() -> tuple[tuple[Family, dict[str, Style]], dict[str, Any]]:
        if any(isinstance(module, ParallelLayer) for module in model.modules()):
            raise ValueError("this model is parallelized already")
        family = family_of(model) if plan is None else _family_from(plan)
        styles = _assign(model, family)
        _check_ties(model, styles)
        tensors = [
            (name, t.shape, t.dtype, t.is_meta) for name, t in (*model.named_parameters(), *model.named_buffers())
        ]
        return (family, styles), {"model or plan": hashlib.sha256(repr((tensors, styles)).encode()).hexdigest()[:12]}

    family, styles = weights.group.together("parallelize", check)
    _copy_first_ranks_rest(model, styles, weights)
    for name, style in styles.items():
        module = model.get_submodule(name)
        options = {"unit": style.unit, "local": style.local} if style.kind in ("column", "row") else {}
        model.set_submodule(name, _layer_for(module, style)(module, weights, **options))
    _close_boundary(model, family, styles, weights)
    return model


def _family_from(plan: Mapping[str, str]) -> Family:
    if not isinstance(plan, Mapping) or not plan:
        raise ValueError(
            f"a plan maps patterns for module names to styles, such as {{'up': 'column'}}, but got {plan!r}"
        )
    for pattern, kind in plan.items():
        if not isinstance(pattern, str) or not isinstance(kind, str) or kind not in _LAYERS:
            raise ValueError(f"the plan maps {pattern!r} to {kind!r}, but must map a name to one of {list(_LAYERS)}")
    return Family({pattern: Style(kind) for pattern, kind in plan.items()})


def _matching(model: nn.Module, pattern: str) -> list[str]:
    """A pattern matches a module's whole name, or its end after a dot."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    return [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")]


def _layer_for(module: nn.Module, style: Style) -> type[ParallelLayer]:
    return LayerNorm if style.kind == "norm" and isinstance(module, nn.LayerNorm) else _LAYERS[style.kind]


def _assign(model: nn.Module, family: Family) -> dict[str, Style]:
    styles: dict[str, Style] = {}
    for pattern, style in family.styles.items():
        names = _matching(model, pattern)
        if not names and not style.head:
            raise ValueError(f"the plan's pattern {pattern!r} matches no module of {type(model).__name__}")
        for name in names:
            if styles.setdefault(name, style) != style:
                raise ValueError(f"the plan makes {name} both {styles[name].kind!r} and {style.kind!r}")
            module = model.get_submodule(name)
            try:
                _layer_for(module, style)._check(module)
            except ValueError as error:
                raise ValueError(f"{name} can't be made {style.kind!r}: {error}") from None
    return styles


def _check_ties(model: nn.Module, styles: dict[str, Style]) -> None:
    first_seen: dict[int, tuple[str, Any]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        style = styles.get(name.rpartition(".")[0])
        split = style and (style.kind.replace("vocab", "column"), style.unit)
        other, other_split = first_seen.setdefault(id(parameter), (name, split))
        if split != other_split:
            raise ValueError(f"{other} and {name} are tied, so the plan must split both in the same way, or neither")


def _copy_first_ranks_rest(model: nn.Module, styles: dict[str, Style], weights: Weights) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name.rpartition(".")[0] not in styles and not tensor.is_meta:
            values = weights.first_ranks(tensor)
            if not values.equal(tensor):
                tensor.detach().copy_(values)


def _close_boundary(model: nn.Module, family: Family, styles: dict[str, Style], weights: Weights) -> None:
    group = weights.group
    for name in _matching(model, family.attention) if family.attention else []:
        attention: Any = model.get_submodule(name)
        rows = attention.q_proj.weight._form.layout.splits[0]
        head = attention.q_proj._split.unit // family.heads_per_unit
        heads = Split(rows.axes, tuple((start // head, stop // head) for start, stop in rows.spans))
        attention.register_forward_hook(partial(boundary.mark_attention_weights, group, heads), prepend=True)
    language_heads = [model.get_submodule(name) for name, style in styles.items() if style.head]
    for module in {model, getattr(model, "base_model", model), *language_heads}:
        module.register_forward_hook(boundary.plain_outputs)
    generate = getattr(model, "generate", None)
    if callable(generate):
        vars(model)["generate"] = partial(boundary.generate_in_step, group, generate)
