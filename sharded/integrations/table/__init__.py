"""Every patch of another package, and every private name that only some features use, with the reason for each.

`compat.py` has the private names of torch that tensors and collectives can't do without.
"""

from sharded.integrations.table import (
    for_adapters,
    for_diffusers,
    for_fsdp,
    for_optimizers,
    for_torch,
    for_trainers,
    for_transformers,
)

TABLE = [
    integration
    for part in (for_torch, for_optimizers, for_fsdp, for_transformers, for_diffusers, for_adapters, for_trainers)
    for integration in part.INTEGRATIONS
]
