"""Split a tensor over 2 ranks and go on writing PyTorch. Run with: python examples/quickstart.py"""

import torch
import torch.distributed as dist
import torch.nn.functional as F

import sharded


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if "nccl" in dist.get_backend() else "cpu"
    whole = torch.randn(16, 35, 26, device=device)
    x = sharded.shard_tensor(whole, sharded.ChunkShardingSpec(dim=1, placements=[0, 1]))

    with sharded.trace() as collectives:
        y = F.layer_norm(x * 2, (35, 26)).softmax(dim=1)  # over the split dim, only row statistics travel

    matches = torch.allclose(y, F.layer_norm(whole * 2, (35, 26)).softmax(dim=1))
    if dist.get_rank() == 0:
        print(y, collectives, f"matches torch: {matches}", sep="\n")


if __name__ == "__main__":
    sharded.spawn(main, 2)
