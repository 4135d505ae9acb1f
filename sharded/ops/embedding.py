"""This op looks rows up in a table. A split vocabulary leaves a pending sum, to which each rank adds its rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sharded.dispatch.call import Call, Operand, Step
from sharded.dispatch.registry import composite, rule
from sharded.dispatch.steps import by_signature, solve_call
from sharded.errors import NoRule
from sharded.kernels.modes import unobserved
from sharded.layout import Span
from sharded.layout.signatures import OpSignature, Solution
from sharded.ops.index import INDEX_DTYPES, as_summable, in_range

# A look-up is a product with one-hot rows.
SIGNATURE = OpSignature(
    {"input": "...", "weight": "vocabulary width"}, ["... width"], summed="vocabulary", factors="input weight"
)


@unobserved
def look_up(ids: Tensor, rows: Tensor, held: Span, vocabulary: int, padding_idx: int | None = None) -> Tensor:
    in_range(ids, vocabulary, "embedding")
    start, stop = held
    if rows.numel() == 0:
        return rows.new_zeros((*ids.shape, rows.shape[1]))
    padding = -1 if padding_idx is None else padding_idx % vocabulary - start  # that row gets no gradient
    padding = padding if 0 <= padding < stop - start else -1
    if stop - start == vocabulary:
        return torch.embedding(rows, ids, padding)
    nearest = ids.clamp(start, stop - 1)
    found = torch.embedding(rows, nearest - start, padding)
    as_summable(found).masked_fill_((nearest != ids).unsqueeze(-1), 0)
    return found


@rule("F.embedding")
def embedding(
    call: Call, input: Operand, weight: Operand, padding_idx: int | None = None, max_norm: Any = None, **options: Any
) -> Step:
    """No tensor data travels. If the ids are split, CPU ranks tell each other of one that is out of range."""
    if max_norm is not None:  # it rewrites the weight
        raise NoRule
    if weight.dtype is torch.float8_e8m0fnu:  # it has no zero for the other ranks to add
        raise NoRule
    ids_are_split, vocabulary = not solve_call(call, SIGNATURE).inputs["input"].is_whole, weight.shape[0]
    if input.dtype not in INDEX_DTYPES:
        raise RuntimeError(f"embedding: the ids must be int32 or int64, but are {input.dtype}")
    if padding_idx is not None and not -vocabulary <= padding_idx < vocabulary:
        raise AssertionError("Padding_idx must be within num_embeddings")

    def local(solution: Solution) -> Callable[..., Tensor]:
        held = solution.inputs["weight"].box(call.group.rank)[0]
        return lambda input, weight, *_, **__: look_up(input, weight, held, vocabulary, padding_idx)

    # Counting each id takes all rows, and torch's own op then gathers them.
    signature = replace(SIGNATURE, factors="") if options.get("scale_grad_by_freq") else SIGNATURE
    return by_signature(call, signature, local, rehearse=False, may_fail=ids_are_split and input.device.type == "cpu")


@composite("torch.embedding")
def weight_first_embedding(
    func: Any,
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """No tensor data travels. If the ids are split, CPU ranks tell each other of one that is out of range."""
    padding = padding_idx if 0 <= padding_idx < len(weight) else None
    return torch.nn.functional.embedding(indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq)
