"""Keeps pickles loading, wherever the classes and functions that they name may move.

A pickle names each of them by its module. So we choose those names here, and they don't follow the source tree.
"""

import sys
from types import ModuleType
from typing import Any

import torch

from sharded import nn
from sharded.layout import Layout, Owner, Split, grid, moves, signatures
from sharded.models import describe
from sharded.ops import pickling
from sharded.specs import mesh, mesh_spec, metadata, spec
from sharded.tensor import plans, replicated, sharded_tensor

# Every name that a release has written into a pickle, apart from those that are still true. Never remove one.
STORED_NAMES: dict[str, Any] = {
    "sharded.grid.Grid": grid.Grid,
    "sharded.layout.Layout": Layout,
    "sharded.layout.Owner": Owner,
    "sharded.layout.Split": Split,
    "sharded.mesh.Mesh": mesh.Mesh,
    "sharded.mesh_spec.MeshShardingSpec": mesh_spec.MeshShardingSpec,
    "sharded.metadata.Placement": metadata.Placement,
    "sharded.metadata.Shard": metadata.Shard,
    "sharded.metadata.ShardMetadata": metadata.ShardMetadata,
    "sharded.metadata.ShardedTensorMetadata": metadata.ShardedTensorMetadata,
    "sharded.metadata.TensorProperties": metadata.TensorProperties,
    "sharded.moves.Costs": moves.Costs,
    "sharded.moves.Move": moves.Move,
    "sharded.nn.describe._Table": describe.Table,
    "sharded.nn.pieced.rebuild": pickling.rebuild_fused,
    "sharded.pickling.rebuild": pickling.rebuild,
    "sharded.plans.ReshardPlan": plans.ReshardPlan,
    "sharded.plans.Step": plans.ReshardStep,
    "sharded.replicated.ReplicatedTensor": replicated.ReplicatedTensor,
    "sharded.rules.Signature": signatures.Signature,
    "sharded.spec.ChunkShardingSpec": spec.ChunkShardingSpec,
    "sharded.spec.ShardingSpec": spec.ShardingSpec,
    "sharded.spec.WholeSpec": spec.WholeSpec,
    "sharded.tensor.ShardedTensor": sharded_tensor.ShardedTensor,
}
# `torch.load` builds nothing that it wasn't told is safe. These only describe shards, or put one together.
_SAFE_MODULES = ("grid", "mesh", "mesh_spec", "metadata", "nn.pieced", "pickling", "rules", "spec")


def keep_stored_names() -> None:
    """New pickles name a public class by where users import it from, and anything else by its name in the table."""
    for stored_name, value in STORED_NAMES.items():
        module_name, _, name = stored_name.rpartition(".")
        module = sys.modules.setdefault(module_name, ModuleType(module_name))
        setattr(module, name, value)
        value.__module__, value.__qualname__ = module_name, name
        if module_name.removeprefix("sharded.") in _SAFE_MODULES:
            torch.serialization.add_safe_globals([(value, stored_name)])
    for package in sys.modules["sharded"], nn:
        for name in package.__all__:
            if isinstance(value := getattr(package, name), type):
                value.__module__ = package.__name__
