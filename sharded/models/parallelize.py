"""Replaces a model's layers with parallel ones, as a plan says."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn
from torch.distributed import ProcessGroup

from sharded import features
from sharded.comm import Group, group_of
from sharded.features import Feature
from sharded.launch.joining import join_if_launched
from sharded.models.adapters.wrappers import keeps_adapters
from sharded.models.blocks.experts import OwnExperts
from sharded.models.blocks.local import localize
from sharded.models.blocks.scans import unfuse_scans
from sharded.models.describe import WHY_WHOLE
from sharded.models.facade import wrap_models
from sharded.models.planning.flow import join
from sharded.models.planning.inference import infer_plan, sharded_styles
from sharded.models.planning.plans import Plan, users_plan
from sharded.models.planning.stand_ins import Arguments
from sharded.models.quantised.formats import method_of, packed_weights
from sharded.models.replaced import replaces_parameters
from sharded.models.styles import Cut, Style
from sharded.models.trust import is_transformers_model
from sharded.models.weight_changes import keep_initialized, note_original
from sharded.nn.layers import ParallelLayer
from sharded.nn.weights import Weights, assign, device_facts, digest, in_order_of_names
from sharded.specs.placing import device_for
from sharded.specs.spec import ChunkShardingSpec, ShardingSpec, validated
from sharded.tensor.scatter import shard_tensor
from sharded.tensor.sharded_tensor import ShardedTensor

Model = TypeVar("Model", bound=nn.Module)


@replaces_parameters
@keeps_adapters
def parallelize(
    model: Model,
    plan: Mapping[str, str] | None = None,
    *,
    process_group: ProcessGroup | None = None,
    example_inputs: Any = None,
) -> Model:
    """Splits a model over the ranks, in place, with rank 0's weights. It still takes and returns plain tensors.

    Args:
        model: Any `nn.Module`, also on the meta device.
        plan: Maps patterns for module names, such as "blocks.*.up", to "column", "row", "vocab", "norm" or
            "experts", or to transformers' styles, such as "colwise". Without one, copies of the model's blocks
            run on made-up inputs, which shows their column and row layers, heads and fused layers.
        process_group: The ranks to split it over. It defaults to all of them.
        example_inputs: A small input of the model, for blocks that don't run on made-up ones, as `describe` would
            say. It is one argument, a tuple or list of arguments, or a dict of keyword arguments.

    Returns:
        The same model.

    Example:
        >>> mlp = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.GELU(), torch.nn.Linear(16, 4))
        >>> mlp = sharded.parallelize(mlp)
        >>> mlp[0].weight.local_tensor().shape, mlp(torch.ones(3, 4)).shape
        (torch.Size([8, 4]), torch.Size([3, 4]))
    """
    join_if_launched()
    weights = Weights(process_group)
    group = weights.group

    def check() -> tuple[Plan, dict[str, Any]]:
        _check_model(model)
        example = None if example_inputs is None else _arguments(model, example_inputs, plan)
        found = infer_plan(model, group, example) if plan is None else _plan_from(model, plan, group)
        _settle_ties(model, found, group, may_change=plan is None)
        local = [block.pairing.block for block in found.local_blocks]
        return found, {"model or plan": digest((found.styles, local)), **device_facts(model, group)}

    found = group.run_and_agree("parallelize", check)
    _apply(model, found.styles, weights)
    unfuse_scans(model)
    localize(model, found.local_blocks, group)
    for name, reason in found.why_whole.items():
        module = model.get_submodule(name)
        if any(each.ndim > 1 and not isinstance(each, ShardedTensor) for each in module.parameters(recurse=False)):
            vars(module)[WHY_WHOLE] = reason
    wrap_models(model, group)
    return model


@replaces_parameters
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
            assign(module, alias, shard)


def _check_model(model: Any) -> None:
    features.require(Feature.SPLITTING)
    if any(map(is_transformers_model, model.modules())) and "transformers" in sys.modules:
        features.require(Feature.TRANSFORMERS_MODELS)
    is_packed = bool(packed_weights(model))
    for module in model.modules():
        if isinstance(module, ParallelLayer) or isinstance(vars(module).get("forward"), OwnExperts):
            raise ValueError("this model is parallelized already")
        settings = getattr(vars(module).get("config"), "quantization_config", None)
        if settings and not is_packed:
            raise ValueError(
                f"this model has quantised weights, which can't be split: its quant_method is {method_of(settings)!r}; "
                "load it with sharded.from_pretrained"
            )


def _arguments(model: nn.Module, example: Any, plan: Any) -> Arguments:
    if plan is not None:
        raise ValueError("example_inputs serves to find a plan, so pass only one of the two")
    args = () if isinstance(example, Mapping) else tuple(example) if type(example) in (tuple, list) else (example,)
    kwargs = dict(example) if isinstance(example, Mapping) else {}
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(f"example_inputs doesn't fit the forward of {type(model).__name__}: {error}") from None
    return args, kwargs


def _plan_from(model: nn.Module, plan: Mapping[str, str], group: Group) -> Plan:
    styles, theirs = users_plan(model, plan)
    # Transformers' styles take for granted that no head is cut in two.
    by_head = sharded_styles(model, group) if theirs else {}
    return Plan(styles | {name: by_head[name] for name in theirs if type(by_head.get(name)) is type(styles[name])})


def _settle_ties(model: nn.Module, plan: Plan, group: Group, may_change: bool) -> None:
    """Tied parameters must be split alike. Where an inferred plan has no style for one, it follows the other."""
    cuts: dict[int, dict[str, Cut | None]] = {}
    styled = {
        join(owner, name): cut
        for owner, style in plan.styles.items()
        for name, cut in style.cuts(model.get_submodule(owner), group).items()
    }
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not may_change or name in styled or name.rpartition(".")[0] in plan.styles:
            cuts.setdefault(id(parameter), {})[name] = styled.get(name)
    for by_name in cuts.values():
        first, *others = by_name
        other = next((name for name in others if by_name[name] != by_name[first]), None)
        if other is None:
            continue
        if not may_change:
            raise ValueError(f"{first} and {other} are tied, so the plan must split both in the same way, or neither")
        owners = {name.rpartition(".")[0] for name in by_name}
        plan.styles = {name: style for name, style in plan.styles.items() if name not in owners}
        plan.why_whole |= dict.fromkeys(owners, "tied to a weight that would be split in another way")
        plan.local_blocks = [
            each for each in plan.local_blocks if owners.isdisjoint([*each.findings.split.columns, each.pairing.row])
        ]


def _apply(model: nn.Module, styles: dict[str, Style], weights: Weights) -> None:
    originals = dict(model.named_parameters(remove_duplicate=False))
    modules = {name: model.get_submodule(name) for name in styles}
    twins: dict[nn.Module, nn.Module] = {}  # a module may have several names
    for name, module in modules.items():
        if module not in twins:
            twins[module] = styles[name].apply(module, weights)
            # The model's code may read a layer's settings, such as a norm's `variance_epsilon`.
            vars(twins[module]).update(
                {key: value for key, value in vars(module).items() if _is_setting(key, twins[module])}
            )
            note_original(twins[module], module)
        if twins[module] is not module:
            model.set_submodule(name, twins[module])
    current = dict(model.named_parameters(remove_duplicate=False))
    converted = {id(old): current[name] for name, old in originals.items() if current[name] is not old}
    for old in originals.values():
        keep_initialized(new := converted.get(id(old), old), old)
        if type(old) is nn.Parameter:  # optimizers are set up by marks such as `_no_weight_decay`
            vars(new).update({key: value for key, value in vars(old).items() if not hasattr(new, key)})
    for name, parameter in current.items():
        if id(parameter) in converted:  # it is tied to one that has a style
            assign(model, name, converted[id(parameter)])
    rest = [(name, each) for name, each in originals.items() if id(each) not in converted]
    weights.take_first_ranks(in_order_of_names([*rest, *model.named_buffers(remove_duplicate=False)]))


def _is_setting(name: str, twin: nn.Module) -> bool:
    return not name.startswith("_") and not hasattr(twin, name)
