"""What optimizers and `DistributedDataParallel` need of torch."""

from typing import Any

from sharded.features import Feature
from sharded.integrations.applying import Integration
from sharded.integrations.rows import Patch, Read
from sharded.integrations.table.for_torch import wants_whole_state
from sharded.training import ddp, muon, optimizers, zero

_DDP = "torch.nn.parallel.distributed:DistributedDataParallel"
_ZERO = "torch.distributed.optim.zero_redundancy_optimizer:ZeroRedundancyOptimizer"
_NO_GROUP_HOOK = "Its default group is the world, whose ranks hold different parts."


def _names_split_parameters(args: tuple, kwargs: dict[str, Any]) -> bool:
    """An optimizer that is about to be made may get an iterator, which can't be searched. Its first step is refused."""
    return bool(zero.split_parameters([getattr(args[0], "param_groups", ()), *args[1:], *kwargs.values()]))


def _has_split_parameters(args: tuple, kwargs: dict[str, Any]) -> bool:
    return optimizers.has_split_parameters(args[0])


INTEGRATIONS = [
    Integration(
        Feature.OPTIMIZER_STATE,
        [
            Patch(
                "torch.optim:Optimizer.load_state_dict",
                "Its hooks belong to one optimizer, and none tells us when an optimizer is made.",
                optimizers.load_state,
            )
        ],
        module="torch.optim",
        waits_for_group=True,
        refuses=_has_split_parameters,
    ),
    Integration(
        Feature.FULL_OPTIMIZER_STATE,
        [
            Patch(
                "torch.distributed.checkpoint.state_dict:_distribute_state_dict",
                "Torch splits only its own tensor types, and would move all of the whole state to the device.",
                optimizers.distribute_state,
            ),
            Patch(
                "torch.distributed._state_dict_utils:_broadcast_tensors",
                "Each rank's device would hold all that rank 0 has sent, until the optimizer loads it.",
                optimizers.broadcast_state,
            ),
        ],
        module="torch.distributed.checkpoint.state_dict",
        waits_for_group=True,
        entries=[f"torch.distributed.checkpoint.state_dict:set_{kind}state_dict" for kind in ("", "optimizer_")],
        refuses=wants_whole_state,
    ),
    Integration(
        Feature.MUON,
        [
            Patch(
                "torch.optim._muon:_zeropower_via_newtonschulz",
                "A tensor sees only the single products, each of which would communicate.",
                muon.orthogonalize,
            )
        ],
        module="torch.optim",
        waits_for_group=True,
        entries=["torch.optim:Muon.step"],
        refuses=_has_split_parameters,
    ),
    Integration(
        Feature.DDP,
        [
            Patch(f"{_DDP}.__init__", _NO_GROUP_HOOK, ddp.construct),
            Patch(f"{_DDP}._ddp_init_helper", "Its reducer would make buckets of the whole sizes.", ddp.build_reducer),
            Patch(
                "torch.distributed:_broadcast_coalesced",
                "It flattens tensors in C++, which would gather them.",
                ddp.broadcast,
            ),
            Read(f"{_DDP}._post_forward", "A forward hook would miss a direct call of forward."),
            Read("torch.nn.parallel.distributed:_find_tensors", "The reducer must see the outputs that torch finds."),
            Read("torch.distributed:Reducer._autograd_hook", "Nothing else says that a gradient is ready."),
            Read(
                "torch.distributed:Reducer._remove_autograd_hooks",
                "Its own hooks would count a pooled parameter twice under reentrant checkpointing.",
            ),
        ],
        module="torch.nn.parallel.distributed",
        waits_for_group=True,
    ),
    Integration(
        Feature.ZERO,
        [
            Patch(f"{_ZERO}.__init__", _NO_GROUP_HOOK, zero.construct),
            Patch(f"{_ZERO}.add_param_group", "The group that it has may not suit split parameters.", zero.add_group),
            Patch(
                f"{_ZERO}._broadcast_params_from_rank",
                "Torch's collectives take only plain tensors.",
                zero.broadcast_parameters,
            ),
            Patch(f"{_ZERO}.consolidate_state_dict", "It pickles the state for another replica.", zero.consolidate),
            Patch(
                f"{_ZERO}.load_state_dict",
                "It moves the whole state to the device before any hook runs.",
                zero.load_state,
            ),
            Read(f"{_ZERO}._partition_parameters", "No function says which replica steps a parameter."),
        ],
        module="torch.distributed.optim",
        waits_for_group=True,
        entries=[f"{_ZERO}.step"],
        refuses=_names_split_parameters,
    ),
]
