"""Run a PyTorch tensor, or a whole model, split across ranks in plain eager code."""

from sharded import debug, fx, install, nn, stored_names
from sharded.comm import trace
from sharded.dispatch.custom import register_sharding
from sharded.errors import CollectiveError, FallbackWarning, ShardingError
from sharded.launch import Pool, spawn
from sharded.layout.signatures import Signature
from sharded.models.decoding.streaming import stream
from sharded.models.describe import describe
from sharded.models.files.pretrained import from_pretrained
from sharded.models.parallelize import parallelize, shard_parameter
from sharded.ops.norm import add_layer_norm, add_rms_norm
from sharded.ops.saving_shards import saving_shards
from sharded.specs.mesh import Mesh
from sharded.specs.mesh_spec import MeshShardingSpec
from sharded.specs.metadata import Shard, ShardMetadata
from sharded.specs.spec import ChunkShardingSpec, ShardingSpec
from sharded.tensor.factories import empty, full, ones, rand, randn, zeros
from sharded.tensor.plans import one_step_layouts, plan_reshard
from sharded.tensor.replicated import ReplicatedTensor
from sharded.tensor.scatter import shard_tensor
from sharded.tensor.sharded_tensor import ShardedTensor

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
    "saving_shards",
    "shard_parameter",
    "shard_tensor",
    "spawn",
    "stream",
    "trace",
    "zeros",
]

install.install()
stored_names.keep_stored_names()
