"""Llama layers with hand-written tensor parallelism, as the graph pass finds them, and what tools/bench.py times."""

import copy
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import _functional_collectives as collectives
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from sharded.fx import SequenceParallelPass

AllReduce = Callable[[Tensor], Tensor]


def our_all_reduce(x: Tensor) -> Tensor:
    return torch.ops.sharded.all_reduce(x, dist.group.WORLD.group_name)


def functional_all_reduce(x: Tensor) -> Tensor:
    return collectives.all_reduce(x, "sum", dist.group.WORLD)


def in_place_all_reduce(x: Tensor) -> Tensor:
    dist.all_reduce(x)
    return x


def _weight(rows: int, columns: int, split: int, ranks: int) -> nn.Parameter:
    """This rank's part of a weight that every rank draws alike."""
    whole = torch.randn(rows, columns) / columns**0.5
    return nn.Parameter(whole.chunk(ranks, split)[dist.get_rank() % ranks].clone())


class RMSNorm(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(1 + torch.randn(hidden) / 10)

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(torch.float32)
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, hidden: int, head_size: int, all_reduce: AllReduce, ranks: int) -> None:
        super().__init__()
        self.head_size, self.all_reduce = head_size, all_reduce
        self.attention_norm, self.mlp_norm = RMSNorm(hidden), RMSNorm(hidden)
        self.q, self.k, self.v = (_weight(hidden, hidden, 0, ranks) for _ in range(3))
        self.gate, self.up = (_weight(3 * hidden, hidden, 0, ranks) for _ in range(2))
        self.out, self.down = _weight(hidden, hidden, 1, ranks), _weight(hidden, 3 * hidden, 1, ranks)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def heads(weight: Tensor) -> Tensor:
            return F.linear(normed, weight).view(batch, tokens, -1, self.head_size).transpose(1, 2)

        def rotated(vectors: Tensor) -> Tensor:
            low, high = vectors.chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

        batch, tokens, _ = x.shape
        normed = self.attention_norm(x)
        q, k, v = rotated(heads(self.q)), rotated(heads(self.k)), heads(self.v)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(batch, tokens, -1)
        x = x + self.all_reduce(F.linear(mixed, self.out))
        normed = self.mlp_norm(x)
        return x + self.all_reduce(F.linear(F.silu(F.linear(normed, self.gate)) * F.linear(normed, self.up), self.down))


class LlamaBlock(nn.Module):
    """Takes [batch, tokens, hidden]. Without an `all_reduce`, it is the whole model on one rank."""

    def __init__(self, all_reduce: AllReduce | None, layers: int = 4, hidden: int = 48, head_size: int = 4) -> None:
        super().__init__()
        torch.manual_seed(0)
        ranks = dist.get_world_size() if all_reduce else 1
        self.layers = nn.ModuleList(Layer(hidden, head_size, all_reduce or torch.clone, ranks) for _ in range(layers))
        self.norm = RMSNorm(hidden)
        self.register_buffer("frequencies", 10000 ** -(torch.arange(0, head_size, 2) / head_size))

    def forward(self, x: Tensor) -> Tensor:
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * self.frequencies
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.norm(x)


def before_and_after(
    tokens: int, hidden: int = 768, all_reduce: AllReduce = our_all_reduce, device: Any = "cpu"
) -> tuple[GraphModule, GraphModule, Tensor]:
    """One traced graph of 4 layers without and with the pass, and their input. Call it on every rank."""
    block = LlamaBlock(all_reduce, hidden=hidden, head_size=hidden // 12)
    block, x = block.to(device).requires_grad_(False), torch.randn(1, tokens, hidden).to(device)
    before = make_fx(block, pre_dispatch=True)(x)
    return before, SequenceParallelPass()(GraphModule(before, copy.deepcopy(before.graph))), x


def pass_timer(layers: int) -> Callable[[], float]:
    """Call it on every rank. Its result runs the pass on a new graph of so many layers, and returns CPU seconds."""
    block = LlamaBlock(our_all_reduce, layers).requires_grad_(False)
    traced = make_fx(block, pre_dispatch=True)(torch.randn(1, 8, 48))

    def seconds() -> float:
        module = GraphModule(traced, copy.deepcopy(traced.graph))
        start = time.thread_time()
        SequenceParallelPass()(module)
        return time.thread_time() - start

    return seconds
