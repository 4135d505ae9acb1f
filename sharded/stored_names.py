"""Keeps pickles loading, wherever the classes and functions that they name may move.

A pickle names each of them by its module. So we choose those names here, and they don't follow the source tree.
"""

import inspect
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

import torch

from sharded import nn
from sharded.layout import Layout, Owner, Split, grid, moves, signatures
from sharded.models import describe, outputs
from sharded.nn import load_notes, loading, state_owners
from sharded.ops import pickling
from sharded.specs import mesh, mesh_spec, metadata, spec
from sharded.tensor import plans, replicated, sharded_tensor

# The names that releases have written into pickles of our objects, except those that still hold. Never remove one.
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
    "sharded.models.boundary._plain_outputs": outputs.plain_outputs,
    "sharded.moves.Costs": moves.Costs,
    "sharded.moves.Move": moves.Move,
    "sharded.nn.describe._Table": describe.Table,
    "sharded.nn.loading.keep_split": loading.keep_split,
    "sharded.nn.load_notes.compare_loads": load_notes.compare_loads,
    "sharded.nn.pieced.rebuild": pickling.rebuild_fused,
    "sharded.nn.state_owners.remember_owner": state_owners.remember_owner,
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
# Where public functions used to be. A pickle of a `functools.partial`, for example, names one.
_FORMER_HOMES = {
    "sharded.custom": ["register_sharding"],
    "sharded.factories": ["empty", "full", "ones", "rand", "randn", "zeros"],
    "sharded.nn.describe": ["describe"],
    "sharded.nn.parallelize": ["parallelize", "shard_parameter"],
    "sharded.nn.pretrained": ["from_pretrained"],
    "sharded.plans": ["one_step_layouts", "plan_reshard"],
    "sharded.scatter": ["shard_tensor"],
}
# `torch.load` builds nothing that it wasn't told is safe. These only describe shards, or put one together.
_SAFE_MODULES = ("grid", "mesh", "mesh_spec", "metadata", "nn.pieced", "pickling", "rules", "spec")


def keep_stored_names() -> None:
    """New pickles name a public class by where users import it from, and anything else by its name in the table."""
    top = sys.modules["sharded"]
    for stored_name, value in STORED_NAMES.items():
        module_name, _, name = stored_name.rpartition(".")
        setattr(_module_named(module_name), name, value)
        _rename(value, module_name, name)
        if module_name.removeprefix("sharded.") in _SAFE_MODULES:
            torch.serialization.add_safe_globals([(value, stored_name)])
    for module_name, names in _FORMER_HOMES.items():
        for name in names:
            setattr(_module_named(module_name), name, getattr(top, name))
    for package in top, nn:
        for name in package.__all__:
            if isinstance(value := getattr(package, name), type):
                _rename(value, package.__name__, name)


def _module_named(name: str) -> ModuleType:
    """An empty one is made where the module no longer exists."""
    if name not in sys.modules:
        sys.modules[name] = module_from_spec(ModuleSpec(name, None))
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, sys.modules[name])
    return sys.modules[name]


def _rename(value: Any, module_name: str, name: str) -> None:
    if isinstance(value, type) and (annotations := inspect.get_annotations(value, eval_str=True)):
        value.__annotations__ = annotations  # as text, they would be looked up in the new module
    value.__module__, value.__qualname__ = module_name, name
