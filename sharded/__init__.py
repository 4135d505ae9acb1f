"""Run a PyTorch tensor, or a whole model, split across ranks in plain eager code."""

from sharded import checkpoint, debug, fx, nn, ops, pickling  # noqa: F401 (some only add to ShardedTensor)
from sharded.comm import trace
from sharded.custom import register_sharding
from sharded.errors import CollectiveError, FallbackWarning, ShardingError
from sharded.factories import empty, full, ones, rand, randn, zeros
from sharded.launch import Pool, spawn
from sharded.mesh import Mesh
from sharded.mesh_spec import MeshShardingSpec
from sharded.metadata import Shard, ShardMetadata
from sharded.nn.describe import describe
from sharded.nn.parallelize import parallelize, shard_parameter
from sharded.nn.pretrained import from_pretrained
from sharded.ops.norm import add_layer_norm, add_rms_norm
from sharded.plans import one_step_layouts, plan_reshard
from sharded.replicated import ReplicatedTensor
from sharded.rules import Signature
from sharded.scatter import shard_tensor
from sharded.spec import ChunkShardingSpec, ShardingSpec
from sharded.tensor import ShardedTensor

_shard_tensor = shard_tensor

__all__ = [
    "ChunkShardingSpec",
    "CollectiveError",
    "FallbackWarning",
    "Mesh",
    "MeshShardingSpec",
    "Pool",
    "ReplicatedTensor",
    "Shard",
    "ShardMetadata",
    "ShardedTensor",
    "ShardingError",
    "ShardingSpec",
    "Signature",
    "_shard_tensor",
    "add_layer_norm",
    "add_rms_norm",
    "debug",
    "describe",
    "empty",
    "from_pretrained",
    "full",
    "fx",
    "nn",
    "one_step_layouts",
    "ones",
    "parallelize",
    "plan_reshard",
    "rand",
    "randn",
    "register_sharding",
    "shard_parameter",
    "shard_tensor",
    "spawn",
    "trace",
    "zeros",
]
