"""Keeps pickles loading, although the classes and functions that they name have moved.

A pickle names each object by its module. This table is the one place that knows the modules of earlier releases.
"""

import sys
from types import ModuleType

import torch

from sharded.layout import grid, moves, signatures
from sharded.ops import pickling
from sharded.specs import mesh, mesh_spec, metadata, spec
from sharded.tensor import plans

# For each module that is gone, what pickles may look up in it. Never remove an entry.
OLD_MODULES: dict[str, dict[str, object]] = {
    "sharded.grid": {"Grid": grid.Grid},
    "sharded.mesh": {"Mesh": mesh.Mesh},
    "sharded.mesh_spec": {"MeshShardingSpec": mesh_spec.MeshShardingSpec},
    "sharded.metadata": {
        "Placement": metadata.Placement,
        "Shard": metadata.Shard,
        "ShardMetadata": metadata.ShardMetadata,
        "ShardedTensorMetadata": metadata.ShardedTensorMetadata,
        "TensorProperties": metadata.TensorProperties,
    },
    "sharded.moves": {"Costs": moves.Costs, "Move": moves.Move},
    "sharded.pickling": {"rebuild": pickling.rebuild},
    "sharded.plans": {"ReshardPlan": plans.ReshardPlan, "Step": plans.ReshardStep},
    "sharded.rules": {"Signature": signatures.Signature},
    "sharded.spec": {"ChunkShardingSpec": spec.ChunkShardingSpec, "WholeSpec": spec.WholeSpec},
}

for _name, _members in OLD_MODULES.items():
    sys.modules[_name] = _module = ModuleType(_name)
    vars(_module).update(_members)
torch.serialization.add_safe_globals([(pickling.rebuild, "sharded.pickling.rebuild")])
