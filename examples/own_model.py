"""Split a model of your own over 2 ranks. It needs no plan. Run with: python examples/own_model.py"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import sharded


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.qkv, self.out = nn.RMSNorm(64), nn.Linear(64, 3 * 64), nn.Linear(64, 64)
        self.norm2, self.up, self.down = nn.RMSNorm(64), nn.Linear(64, 257), nn.Linear(257, 64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.norm2(x)).relu())


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if "nccl" in dist.get_backend() else "cpu"
    model, x = nn.Sequential(Block(), Block(), Block()).to(device), torch.randn(2, 40, 64, device=device)
    expected = model(x)

    sharded.parallelize(model)

    matches = torch.allclose(model(x), expected, atol=1e-5)
    if dist.get_rank() == 0:
        print(sharded.describe(model), f"matches torch: {matches}", sep="\n")


if __name__ == "__main__":
    sharded.spawn(main, 2)
