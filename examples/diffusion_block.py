"""Run a diffusion transformer's block on a long sequence that is split by token. The block's code is plain torch.

Run with: python examples/diffusion_block.py
"""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sharded

RANKS, TOKENS, WIDTH, HEADS = 3, 1001, 160, 5  # the ranks divide neither the tokens nor the heads


def rotate(heads: Tensor, turns: Tensor) -> Tensor:
    pairs = torch.view_as_complex(heads.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2)


class Block(nn.Module):
    """Attention with rotary positions, cross-attention to a text, and an MLP. The time step modulates the norms."""

    def __init__(self) -> None:
        super().__init__()
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, 6 * WIDTH))
        self.norm, self.head_norm = nn.LayerNorm(WIDTH, elementwise_affine=False), nn.RMSNorm(WIDTH // HEADS)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.cross_q, self.cross_kv = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor, time: Tensor, text: Tensor, turns: Tensor) -> Tensor:
        def by_head(features: Tensor) -> Tensor:
            return features.unflatten(-1, (HEADS, -1)).transpose(1, 2)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(time)[:, None].chunk(6, -1)
        q, k, v = map(by_head, self.qkv(self.norm(x) * (1 + scale) + shift).chunk(3, -1))
        x = x + gate * self.out(attend(rotate(self.head_norm(q), turns), rotate(self.head_norm(k), turns), v))
        x = x + attend(by_head(self.cross_q(self.norm(x))), *map(by_head, self.cross_kv(text).chunk(2, -1)))
        return x + mlp_gate * self.mlp(self.norm(x) * (1 + mlp_scale) + mlp_shift)


def main() -> str:
    warnings.simplefilter("error", sharded.FallbackWarning)
    torch.manual_seed(0)  # all ranks make the same block and the same inputs
    block, x = Block(), torch.randn(2, TOKENS, WIDTH)
    angles = torch.outer(torch.arange(TOKENS), torch.logspace(0, -4, WIDTH // HEADS // 2))
    others = torch.randn(2, WIDTH), torch.randn(2, 12, WIDTH), torch.polar(torch.ones_like(angles), angles)

    by_token = sharded._shard_tensor(x, sharded.ChunkShardingSpec(dim=1, placements=range(RANKS)))
    with torch.no_grad(), sharded.trace() as traced:
        result = block(by_token, *others)
    matches = torch.allclose(result.full_tensor(), block(x, *others), atol=1e-4)
    return f"{traced}\nrank 0 holds {result.local_tensor().shape[1]} of {TOKENS} tokens; matches torch: {matches}"


if __name__ == "__main__":
    print(sharded.spawn(main, RANKS, device="cpu")[0])
