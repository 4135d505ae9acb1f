"""Data and tensor parallel inference on a 2 x 2 mesh. Run it with `python examples/mesh.py`."""

import torch
from torch import nn

import sharded
from sharded import MeshShardingSpec, ShardedTensor


def main():
    mesh = sharded.Mesh((2, 2), names=("dp", "tp"))
    torch.manual_seed(0)
    device = torch.device("cuda" if "nccl" in torch.distributed.get_backend() else "cpu")
    model = nn.Sequential(nn.Linear(16, 50), nn.GELU(), nn.Linear(50, 16), nn.LayerNorm(16)).to(device)
    batch = torch.randn(5, 20, 16, device=device)
    with torch.no_grad():
        expected = model(batch)

        # Each pair of ranks holds the whole model between them, and takes its part of the batch.
        sharded.shard_parameter(model[0], "weight", MeshShardingSpec(mesh, {0: "tp"}))
        sharded.shard_parameter(model[2], "weight", MeshShardingSpec(mesh, {1: "tp"}))
        x = sharded.shard_tensor(batch, MeshShardingSpec(mesh, {0: "dp"}))
        with sharded.trace() as traced:
            y = model(x)

        back = ShardedTensor.from_dtensor(y.to_dtensor())
        return f"{y}\n{traced}\nmatches torch: {torch.allclose(back, expected, atol=1e-5)}"


if __name__ == "__main__":
    print(sharded.spawn(main, 4)[0])
