"""Replaces a model's layers with parallel ones, as a plan says."""

import hashlib
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn
from torch.distributed import ProcessGroup

from sharded.comm import Group, group_of
from sharded.layout import Split
from sharded.models import boundary
from sharded.models.adapters import keeps_adapters
from sharded.models.families import Family, Style, family_for
from sharded.models.heads import Heads
from sharded.models.local_blocks import localize_blocks
from sharded.nn.layers import (
    ColumnParallelLinear,
    ParallelLayer,
    ParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    check_float,
    is_transposed,
)
from sharded.nn.norms import LayerNorm, RMSNorm
from sharded.nn.splits import even_split, split_of_parts
from sharded.nn.weights import Weights, device_facts
from sharded.specs.placing import device_for
from sharded.specs.spec import ChunkShardingSpec, ShardingSpec, validated
from sharded.tensor.scatter import shard_tensor
from sharded.tensor.sharded_tensor import ShardedTensor

Model = TypeVar("Model", bound=nn.Module)

_LAYERS: dict[str, type[ParallelLayer]] = {
    "column": ColumnParallelLinear,
    "row": RowParallelLinear,
    "vocab": VocabParallelEmbedding,
    "norm": RMSNorm,
}


@keeps_adapters
def parallelize(
    model: Model, plan: Mapping[str, str] | None = None, *, process_group: ProcessGroup | None = None
) -> Model:
    """Splits a model over the ranks, in place, with rank 0's weights. It still takes and returns plain tensors.

    Args:
        model: Any `nn.Module`. Without a plan it must be a transformers model of a known family.
        plan: Maps patterns for module names, such as "blocks.*.up", to "column", "row", "vocab" or "norm".
        process_group: The ranks to split it over. It defaults to all of them.

    Returns:
        The same model.

    Example:
        >>> mlp = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.GELU(), torch.nn.Linear(16, 4))
        >>> mlp = sharded.parallelize(mlp, {"0": "column", "2": "row"})
        >>> mlp[0].weight.local_tensor().shape, mlp(torch.ones(3, 4)).shape
        (torch.Size([8, 4]), torch.Size([3, 4]))
    """
    weights = Weights(process_group)
    group = weights.group

    def check() -> tuple[tuple[Family, Heads | None, dict[str, Style]], dict[str, Any]]:
        if not isinstance(model, nn.Module):
            raise ValueError(f"parallelize takes an nn.Module, not {type(model).__name__}")
        if any(isinstance(module, ParallelLayer) for module in model.modules()):
            raise ValueError("this model is parallelized already")
        config = getattr(model, "config", None)
        if getattr(config, "quantization_config", None):
            raise ValueError("this model has quantised weights, which can't be split")
        family = family_for(config) if plan is None else _family_from(plan)
        heads = Heads.of(config, group.size) if family.attention else None
        styles = _assign(model, family, heads, group)
        _check_ties(model, styles)
        tensors = [
            (name, t.shape, t.dtype, t.is_meta) for name, t in (*model.named_parameters(), *model.named_buffers())
        ]
        digest = hashlib.sha256(repr((tensors, styles, heads)).encode()).hexdigest()[:12]
        return (family, heads, styles), {"model or plan": digest, **device_facts(model, group)}

    family, heads, styles = group.run_and_agree("parallelize", check)
    _copy_first_ranks_rest(model, styles, weights)
    modules = {name: model.get_submodule(name) for name in styles}
    twins: dict[nn.Module, nn.Module] = {}  # a module may have several names
    for name, module in modules.items():
        if module not in twins:
            twins[module] = _twin(module, styles[name], heads, weights)
        model.set_submodule(name, twins[module])
    if heads:
        blocks = [model.get_submodule(name) for pattern in family.blocks for name in _matching(model, pattern)]
        attentions = {model.get_submodule(name) for name in _matching(model, family.attention)}
        localize_blocks(blocks, attentions, heads, group)
    boundary.close(model, [model.get_submodule(name) for name, style in styles.items() if style.head], group)
    return model


def shard_parameter(
    module: nn.Module,
    name: str,
    spec: ShardingSpec,
    src_rank: int | None = 0,
    process_group: ProcessGroup | None = None,
) -> None:
    """Replaces one parameter with a ShardedTensor. The module's code needs no change.

    Args:
        module: The module that holds the parameter. Wherever else it holds the same one, the two stay tied.
        name: The parameter's name, which may be dotted.
        spec: How to split it.
        src_rank: The rank whose values all ranks get. With None, each rank slices its own copy.
        process_group: The ranks to split it over. It defaults to all of them.

    Example:
        >>> layer = torch.nn.Linear(4, 6)
        >>> sharded.shard_parameter(layer, "weight", sharded.ChunkShardingSpec(0, [0, 1]))
        >>> layer(torch.ones(5, 4)).local_tensor().shape
        torch.Size([5, 3])
    """
    group = group_of(process_group)

    def find() -> tuple[nn.Parameter, dict[str, Any]]:
        if not isinstance(module, nn.Module):
            raise ValueError(f"shard_parameter takes an nn.Module, not {type(module).__name__}")
        parameters = dict(module.named_parameters(remove_duplicate=False))
        if not isinstance(name, str) or name not in parameters:
            some = ", ".join(list(parameters)[:6])
            if len(parameters) > 6:
                some += ", ..."
            raise ValueError(f"{type(module).__name__} has no parameter {name!r}; it has {some or 'none'}")
        if isinstance(parameters[name], ShardedTensor):
            raise ValueError(f"{name} is sharded already; to move it, use its .reshard(spec)")
        if isinstance(spec, ChunkShardingSpec):  # the first message should travel from the GPU that it names
            device_for(group, validated(spec, parameters[name].ndim).placements, parameters[name])
        return parameters[name], {"name": name}

    parameter = group.run_and_agree("shard_parameter", find)
    shard = nn.Parameter(shard_tensor(parameter.detach(), spec, src_rank, process_group), parameter.requires_grad)
    for alias, each in list(module.named_parameters(remove_duplicate=False)):
        if each is parameter:
            owner, _, attribute = alias.rpartition(".")
            setattr(module.get_submodule(owner), attribute, shard)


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


def _features(module: Any, style: Style, heads: Heads | None, group: Group) -> Split:
    """How a linear layer splits its features."""
    layer = ColumnParallelLinear if style.kind == "column" else RowParallelLinear
    length = module.weight.shape[layer._split_dim(module)]
    if heads is None or "even" in style.parts:
        split = even_split(group, length, len(style.parts))
    else:
        split = split_of_parts([heads.features(part) for part in style.parts])
    if split.length != length:
        raise ValueError(f"it has {length} features, but the model's configuration makes that {split.length}")
    return split


def _twin(module: nn.Module, style: Style, heads: Heads | None, weights: Weights) -> nn.Module:
    if style.kind == "kept":
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, weights.split(parameter, 0))
        return module
    layer: Any = _layer_for(module, style)
    if issubclass(layer, ParallelLinear):
        return layer(module, weights, _features(module, style, heads, weights.group))
    return layer(module, weights, style.gather) if style.kind == "norm" else layer(module, weights)


def _assign(model: nn.Module, family: Family, heads: Heads | None, group: Group) -> dict[str, Style]:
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
                if style.kind == "kept":
                    check_float(module)
                else:
                    _layer_for(module, style)._check(module)
                if style.kind in ("column", "row"):
                    _features(module, style, heads, group)
            except ValueError as error:
                raise ValueError(f"{name} can't be made {style.kind!r}: {error}") from None
    return styles


def _check_ties(model: nn.Module, styles: dict[str, Style]) -> None:
    first_seen: dict[int, tuple[str, Any]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owner = name.rpartition(".")[0]
        style, transposed = styles.get(owner), is_transposed(model.get_submodule(owner))
        split = None
        if style:
            kind = "column" if style.kind in ("vocab", "kept") else style.kind  # all three split the weight's rows
            split = kind, style.parts, transposed
        other, other_split = first_seen.setdefault(id(parameter), (name, split))
        if split != other_split:
            raise ValueError(f"{other} and {name} are tied, so the plan must split both in the same way, or neither")


def _copy_first_ranks_rest(model: nn.Module, styles: dict[str, Style], weights: Weights) -> None:
    """Gives rank 0's values to the buffers, and to the parameters that the plan leaves alone."""
    rest = [(name, each) for name, each in model.named_parameters() if name.rpartition(".")[0] not in styles]
    for _, tensor in (*rest, *model.named_buffers()):
        if not tensor.is_meta and not isinstance(tensor, ShardedTensor):
            values = weights.first_ranks(tensor)
            if not values.equal(tensor):
                tensor.detach().copy_(values)
