"""Finds the blocks of a transformers model that may pass plain local tensors, and sets them up to do so."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from sharded.comm import Group
from sharded.models.attention import LocalAttention
from sharded.models.heads import Heads
from sharded.nn.blocks import Block
from sharded.nn.layers import ParallelLayer, ParallelLinear

_ELEMENTWISE = (nn.Dropout, nn.GELU, nn.Identity, nn.ReLU, nn.SiLU, nn.Tanh)


def localize_blocks(blocks: Iterable[nn.Module], attentions: set[nn.Module], heads: Heads, group: Group) -> None:
    """Where blocks nest, the inner one comes first in `blocks`, and keeps its layers."""
    claimed: set[nn.Module] = set()
    for module in blocks:
        members = set(module.modules()) - claimed
        claimed |= members
        if not members or not all(map(_is_known, module.modules())):
            continue
        stand_ins = {each: LocalAttention(each, heads, group) for each in members & attentions}
        for attention, stand_in in stand_ins.items():
            vars(attention)["forward"] = stand_in
        vars(module)["forward"] = block = Block(module, _is_trusted)
        for attention, stand_in in stand_ins.items():
            stand_in.block = block
            block.head_sizes |= dict.fromkeys(attention.children(), getattr(attention, "head_dim", 0))
        for layer in members:
            if isinstance(layer, ParallelLinear):
                layer._block = block


def _is_known(module: nn.Module) -> bool:
    """Whether we know the module's code, and the plan has replaced it if it has weights."""
    if type(module) in _ELEMENTWISE or isinstance(module, ParallelLayer):
        return True
    return _is_trusted(type(module)) and _is_trusted(module.forward) and not list(module.parameters(recurse=False))


def _is_trusted(code: Any) -> bool:
    """Whether it is transformers' or ours. Transformers leaves hooks of its own, which only collect hidden states."""
    package = str(getattr(code, "__module__", "")).partition(".")[0]
    return package in ("transformers", "sharded")
