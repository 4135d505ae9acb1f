"""These ops measure the distance or the angle between vectors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sharded.dispatch.call import Call, Operand
from sharded.dispatch.registry import composite, rule
from sharded.layout.signatures import OpSignature
from sharded.ops.reduction import widened


@rule("cdist")
def cdist(call: Call, input: Operand, other: Operand, *args: Any, **options: Any) -> OpSignature:
    """A split by batch or by point needs no communication. A split width is gathered."""
    first, second = sorted(call.operands, key=lambda name: name not in ("input", "x1"))
    return OpSignature({first: "... a width", second: "... b width"}, ["... a b"], saved="?")


@composite("F.normalize")
def normalize(func: Any, input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    """These communicate as `norm` does."""
    return input / input.norm(p, dim, keepdim=True).clamp_min(eps)


@composite("pairwise_distance")
def pairwise_distance(
    func: Any, input: Tensor, other: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """These communicate as `norm` does."""
    return (input - other + eps).norm(p, -1, keepdim)


@composite("cosine_similarity")
def cosine_similarity(
    func: Callable[..., Tensor], input: Tensor, other: Tensor, dim: int = 1, eps: float = 1e-8
) -> Tensor:
    """Over the split dim, three numbers travel for each pair of vectors. Other dims need no communication."""
    stand_ins = (torch.ones([1] * each.ndim, dtype=each.dtype, device=each.device) for each in (input, other))
    dtype = func(*stand_ins, dim, eps).dtype
    units = []
    for each in torch.broadcast_tensors(input.to(widened(dtype)), other.to(widened(dtype))):
        length = torch.linalg.vector_norm(each, 2, dim, keepdim=True)
        units.append(each / (length + (length.clamp_min(eps) - length).detach()))  # as in torch, eps hides no gradient
    return (units[0] * units[1]).sum(dim).to(dtype)
