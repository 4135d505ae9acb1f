"""Split a model of your own over 2 ranks, with a plan. Run with: python examples/own_model.py"""

import torch
import torch.distributed as dist
from torch import nn

import sharded


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(64), nn.Linear(64, 257), nn.Linear(257, 64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.up(self.norm(x)).relu())


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if "nccl" in dist.get_backend() else "cpu"
    model, x = nn.Sequential(Block(), Block(), Block()).to(device), torch.randn(2, 40, 64, device=device)
    expected = model(x)

    sharded.parallelize(model, {"norm": "norm", "up": "column", "down": "row"})

    matches = torch.allclose(model(x), expected, atol=1e-5)
    if dist.get_rank() == 0:
        print(sharded.describe(model), f"matches torch: {matches}", sep="\n")


if __name__ == "__main__":
    sharded.spawn(main, 2)
