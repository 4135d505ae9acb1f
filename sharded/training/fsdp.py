"""Lets torch's `fully_shard` cut a split model over the data axis. Buckets, prefetching and casts stay FSDP's own."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from sharded.comm import Group, group_of
from sharded.comm.subgroups import connect
from sharded.errors import ShardingError
from sharded.models.input_check import group_round
from sharded.nn.packed import PackedWeight
from sharded.nn.weights import digest_of_tensors, group_of_model
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import form_of
from sharded.tensor.terms import add_to_pool
from sharded.training import fsdp_comm
from sharded.training.fsdp_mesh import TrainingMesh
from sharded.training.replicas import replicas_of

_OP = "fully_shard"
_WAS_TAKEN = "_sharded_was_taken_by_fsdp"
_TORCH = "torch.distributed"

_making: ContextVar[Callable[..., Any] | None] = ContextVar("making", default=None)


def split_group_of(modules: Any) -> Group | None:
    """For what `fully_shard` takes. A norm or an adapter has no split parameter, but may be part of a split model."""
    modules = [each for each in _as_list(modules) if isinstance(each, nn.Module)]
    return next(filter(None, (find(each) for find in (group_of_model, group_round) for each in modules)), None)


def _as_list(modules: Any) -> list[Any]:
    return list(modules) if isinstance(modules, list | tuple) else [modules]


def fully_shard(original: Callable[..., Any], /, module: Any, **options: Any) -> Any:
    if not (group := split_group_of(module)):
        return original(module, **options)
    from sharded.training.fsdp_parameter import SplitParameter

    modules = _as_list(module)
    try:
        data = options.get("mesh") or _data_axis(group)
        mesh, dims = group_of(None).run_and_agree(_OP, partial(_plan, group, data, modules, options))
    except Exception:
        _forget_attempt(modules)
        raise
    connect(mesh.grid)
    made: list[SplitParameter] = []

    def make(parameter: nn.Parameter, *others: Any) -> SplitParameter:
        made.append(SplitParameter(mesh, dims[parameter], parameter, *others))
        vars(parameter)[_WAS_TAKEN] = True
        return made[-1]

    token = _making.set(make)
    try:
        result = original(module, **options | {"mesh": data, "shard_placement_fn": None})
    finally:
        _making.reset(token)
    if made:
        _add_hooks(modules, made, group)
    if made and data.device_type == "cpu":
        modules[0].set_custom_all_gather(fsdp_comm.AllGather())
        modules[0].set_custom_reduce_scatter(fsdp_comm.ReduceScatter())
    return result


def _forget_attempt(modules: list[nn.Module]) -> None:
    """Torch has marked the modules before it calls `fully_shard`'s own code, and would refuse a second try."""
    contract = sys.modules[f"{_TORCH}._composable.contract"]
    for key in contract.STATE_KEY, contract.REGISTRY_KEY:
        for table, owner in [(vars(each)[key], each) for each in modules if vars(each).get(key)]:
            table.popitem()
            if not table:
                del vars(owner)[key]


def _data_axis(group: Group) -> DeviceMesh:
    """Torch's default mesh has all ranks, of which the model's own are taken."""
    replicas = replicas_of(group)
    if replicas.count == 1:
        raise ShardingError(
            "fully_shard: this model is split over all ranks, which leaves none for a data axis; split it over one "
            'axis of a DeviceMesh, with process_group=mesh.get_group("tensor")'
        )
    return DeviceMesh.from_group(replicas.across.process_group, group.default_device.type)


def _plan(group: Group, data: DeviceMesh, modules: list[nn.Module], options: dict[str, Any]) -> tuple[Any, dict]:
    """The mesh, and the dim that the data axis cuts of each parameter. Every refusal comes from here."""
    if options.get("dp_mesh_dims") is not None:
        raise ShardingError('fully_shard: dp_mesh_dims is for DTensors; pass the data axis alone, as mesh["data"]')
    mesh = TrainingMesh.of(group, data)
    size = options.get("reshard_after_forward")
    if type(size) is int and size not in (1, mesh.data_size):
        raise ShardingError(f"fully_shard: a split model takes reshard_after_forward=True or False, but not {size}")
    ignored = options.get("ignored_params") or set()
    named = [(name, each) for module in modules for name, each in _unclaimed(module) if each not in ignored]
    for name, parameter in named:
        _check_parameter(name, parameter, group)
    dims = {each: _dim_to_cut(name, each, options.get("shard_placement_fn")) for name, each in named}
    facts = {"mesh": str(mesh[1:]), "module": digest_of_tensors(named), "shard_placement_fn": list(dims.values())}
    return (mesh, dims), facts


def _unclaimed(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The parameters that no earlier call has taken with a module inside this one."""
    torchs = sys.modules[f"{_TORCH}.fsdp"], sys.modules[f"{_TORCH}.tensor"]
    yield from module.named_parameters(prefix, recurse=False)
    for name, child in module.named_children():
        name = f"{prefix}.{name}".lstrip(".")
        if not isinstance(child, torchs[0].FSDPModule):
            yield from _unclaimed(child, name)
        elif any(isinstance(each, torchs[1].DTensor) for each in child.parameters()):
            raise ShardingError(
                f"fully_shard: {name} was sharded as a plain module, so its parameters can't share an optimizer with "
                "the split ones; leave it to the call for the whole model"
            )


def _check_parameter(name: str, parameter: Tensor, group: Group) -> None:
    if isinstance(parameter, PackedWeight):
        problem = "is quantised; shard the float model, or use DistributedDataParallel for its adapters"
    elif _WAS_TAKEN in vars(parameter):
        problem = "is tied to a weight that an earlier call has taken; pass both modules in one list, or neither"
    elif not isinstance(parameter, ShardedTensor):
        problem = "" if type(parameter) is nn.Parameter else f"is a {type(parameter).__name__}; make it a plain one"
    elif form_of(parameter).group is not group or form_of(parameter).layout.grid != group.grid:
        problem = "lies on a mesh already; call fully_shard on inner modules first, and split over one axis alone"
    else:
        problem = ""
    if problem or not parameter.ndim:
        raise ShardingError(f"fully_shard: {name} {problem or 'is a scalar; give it the shape (1,)'}")


def _dim_to_cut(name: str, parameter: Tensor, choose: Callable[[Tensor], Any] | None) -> int:
    chosen = choose(parameter) if choose else None
    if chosen is not None and not -parameter.ndim <= getattr(chosen, "dim", parameter.ndim) < parameter.ndim:
        raise ShardingError(f"fully_shard: shard_placement_fn must give None or a Shard of a dim of {name}: {chosen}")
    if isinstance(parameter, ShardedTensor) and (dim := form_of(parameter).layout.segmented_dim) is not None:
        return dim  # a layout with segments splits no other dim
    return 0 if chosen is None else chosen.dim % parameter.ndim


def make_parameter(original: Callable[..., Any], /, parameter: nn.Parameter, *others: Any) -> Any:
    if make := _making.get():
        return make(parameter, *others)
    if isinstance(parameter, ShardedTensor | PackedWeight):
        raise ShardingError("this use of FSDP would gather a split parameter; call fully_shard over the data axis")
    return original(parameter, *others)


def _add_hooks(modules: list[Any], parameters: list[Any], group: Group) -> None:
    def pool(*_: Any) -> None:
        """It runs after FSDP's own hook. So the sum comes in the backward pass before FSDP takes the gradients."""
        add_to_pool([each.unsharded_param for each in parameters], group)

    for module in modules:
        module.register_forward_pre_hook(pool)
    for owner in {owner for each in parameters for owner, _ in each.places()}:
        # FSDP has such a hook too, but that would come after the one that cuts a whole tensor to fit the parameter.
        handle = owner.register_load_state_dict_pre_hook(lambda *_: modules[0].reshard())
        handle.hooks_dict_ref().move_to_end(handle.id, last=False)


def reduce_gradients(original: Callable[..., Any], /, parameters: list[Any], *args: Any, **kwargs: Any) -> Any:
    if not parameters or not hasattr(parameters[0], "being_reduced"):
        return original(parameters, *args, **kwargs)
    with ExitStack() as stack:
        for each in parameters:
            stack.enter_context(each.being_reduced())
        return original(parameters, *args, **kwargs)


def put_to_rest(model: nn.Module) -> bool:
    """A call without a backward pass leaves some parameters gathered. Returns whether FSDP has any of the model's."""
    kind = getattr(sys.modules.get(f"{_TORCH}.fsdp"), "FSDPModule", ())
    units: list[Any] = [each for each in model.modules() if isinstance(each, kind)]
    for unit in units:
        unit.reshard()
    return bool(units)


def refuse_unless_averaged(model: nn.Module, group: Group) -> None:
    """For a model at rest, to which a trainer adds no data parallelism of its own."""
    for name, each in model.named_parameters():
        if each.requires_grad and not (isinstance(each, ShardedTensor) and form_of(each).group.size > group.size):
            raise ShardingError(
                f"fully_shard has not taken {name}, so each replica would train its own; add any adapter first, with "
                "get_peft_model, and call fully_shard last on the whole model"
            )


def refuse_first_fsdp(original: Callable[..., Any], wrapper: Any, /, module: Any, *args: Any, **kwargs: Any) -> None:
    if split_group_of(module):
        raise ShardingError(
            "FullyShardedDataParallel flattens parameters, which would undo the model's split; "
            "use torch.distributed.fsdp.fully_shard over the data axis"
        )
    original(wrapper, module, *args, **kwargs)
