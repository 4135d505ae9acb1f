"""What `fully_shard` needs of torch."""

from sharded.features import Feature
from sharded.integrations.applying import Integration
from sharded.integrations.rows import Patch, Read
from sharded.training import fsdp

_PUBLIC = "torch.distributed.fsdp"
_GROUP = f"{_PUBLIC}._fully_shard._fsdp_param_group"
_OVERRIDDEN = """
    _get_grad_inner_tensor _setattr_on_modules _sharded_local_tensor free_unsharded_param init_all_gather_outputs
    init_unsharded_param reset_sharded_param to_sharded_dtensor unsharded_param
"""

INTEGRATIONS = [
    Integration(
        Feature.FSDP,
        [
            Patch(
                f"{_PUBLIC}:fully_shard",
                "It would take a split parameter for a plain one and gather it, and has no hook before it starts.",
                fsdp.fully_shard,
                imported_by_name=True,
            ),
            Patch(
                f"{_PUBLIC}:FullyShardedDataParallel.__init__",
                "It would gather the split parameters into a flat one.",
                fsdp.refuse_first_fsdp,
            ),
            Patch(
                f"{_GROUP}:FSDPParam",
                "The hooks for subclasses leave a DTensor at rest, which can't describe uneven or fused shards.",
                fsdp.make_parameter,
            ),
            Patch(
                f"{_GROUP}:foreach_reduce",
                "It adds a gradient only to a DTensor.",
                fsdp.reduce_gradients,
            ),
            *(
                Read(f"{_PUBLIC}._fully_shard._fsdp_param:FSDPParam.{name}", "Our subclass overrides or reads it.")
                for name in _OVERRIDDEN.split()
            ),
            *(
                Read(f"torch.distributed._composable.contract:{name}", "Nothing else unmarks a refused module.")
                for name in ("STATE_KEY", "REGISTRY_KEY")
            ),
        ],
        module=_PUBLIC,
        waits_for_group=True,
        refuses=lambda args, kwargs: any(map(fsdp.split_group_of, (*args, *kwargs.values()))),
    )
]
