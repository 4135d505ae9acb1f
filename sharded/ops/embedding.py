"""This op looks rows up in a table. A split vocabulary leaves a pending sum, to which each rank adds its rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sharded.dispatch.call import Call, Operand, Step
from sharded.dispatch.registry import handler, rule
from sharded.dispatch.steps import by_signature, solve_call
from sharded.errors import NoRule
from sharded.layout import Span
from sharded.layout.signatures import OpSignature, Solution
from sharded.ops.index import INDEX_DTYPES, as_summable, in_range

SIGNATURE = OpSignature({"input": "...", "weight": "vocabulary width"}, ["... width"], summed="vocabulary")


def look_up(ids: Tensor, rows: Tensor, held: Span, vocabulary: int) -> Tensor:
    in_range(ids, vocabulary, "embedding")
    start, stop = held
    if rows.numel() == 0:
        return rows.new_zeros((*ids.shape, rows.shape[1]))
    if stop - start == vocabulary:
        return torch.embedding(rows, ids)
    nearest = ids.clamp(start, stop - 1)
    found = torch.embedding(rows, nearest - start)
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
        return lambda input, weight, *_, **__: look_up(input, weight, held, vocabulary)

    return by_signature(call, SIGNATURE, local, rehearse=False, may_fail=ids_are_split and input.device.type == "cpu")


@handler("torch.embedding")
def weight_first_embedding(weight: Tensor, indices: Tensor, *for_gradients: Any, **options: Any) -> Tensor:
    """No tensor data travels. If the ids are split, CPU ranks tell each other of one that is out of range."""
    return torch.nn.functional.embedding(indices, weight)
