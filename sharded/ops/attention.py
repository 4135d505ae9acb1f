"""This is scaled dot-product attention, with grouped queries and masks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sharded.dispatch.call import Call, Operand, Step
from sharded.dispatch.recording import in_terms_of_other_ops
from sharded.dispatch.registry import rule
from sharded.dispatch.steps import by_signature, solve_call
from sharded.errors import NoRule
from sharded.layout import Split
from sharded.layout.signatures import OpSignature, Solution
from sharded.ops.reduction import widened


@rule("F.scaled_dot_product_attention")
def attention(
    call: Call,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Step:
    """A split by batch, or by head in whole KV groups, needs no communication. Otherwise the keys and values are
    gathered. With `is_causal`, queries that are split by token are gathered too. With dropout, it communicates as its
    products and its softmax do.
    """
    if len(call.operands) != 3 + (attn_mask is not None):
        raise NoRule
    if dropout_p:
        call.rehearse(lambda name, operand: operand.meta())
        return in_terms_of_other_ops(call.bind(_with_dropout))
    grouped = enable_gqa and min(query.ndim, key.ndim, value.ndim) > 2 and query.shape[-3] != key.shape[-3]
    if grouped and (not key.shape[-3] or query.shape[-3] % key.shape[-3] or key.shape[-3] != value.shape[-3]):
        raise NoRule
    heads, kv_heads = ("... head", "... kv_head") if grouped else ("...", "...")
    inputs = {
        "query": f"{heads} query_token width",
        "key": f"{kv_heads} key_token width",
        "value": f"{kv_heads} key_token value_width",
        "attn_mask": f"{heads} query_token key_token",
    }
    whole = "value_width query_token" if is_causal else "value_width"
    signature = OpSignature(
        inputs,
        [f"{heads} query_token value_width"],
        whole=whole,
        broadcast="attn_mask",
        saved=f"{' '.join(inputs)} result",
    )
    solution = solve_call(call, signature)
    split = solution.outputs[0].splits[-3] if grouped else None
    if split is None:
        return by_signature(call, signature, solution=solution)

    size = query.shape[-3] // key.shape[-3]
    if all(edge % size == 0 for span in split.spans for edge in span):
        groups = Split(split.axes, tuple((start // size, stop // size) for start, stop in split.spans))
        for name in "key", "value":
            solution.inputs[name] = solution.inputs[name].with_split(call.operands[name].ndim - 3, groups)
        return by_signature(call, signature, solution=solution)
    return by_signature(call, signature, lambda solution: _with_own_kv_heads(call, solution, size), solution=solution)


def _with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Spelled out, so that the mask is drawn for all heads as one process would draw it on the CPU."""
    if enable_gqa:
        key, value = (
            each.unsqueeze(-3).expand(*each.shape[:-2], query.shape[-3] // each.shape[-3], -1, -1).flatten(-4, -3)
            for each in (key, value)
        )
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    scores = scores.to(widened(scores.dtype))
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype is torch.bool else scores + attn_mask
    sees_nothing = (scores == -torch.inf).all(-1, keepdim=True)  # such a row gets zeros
    weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    return torch.nn.functional.dropout(weights, dropout_p).to(value.dtype) @ value


def _with_own_kv_heads(call: Call, solution: Solution, group_size: int) -> Callable[..., Tensor]:
    """Where a KV group straddles ranks, each of this rank's heads picks its own from the whole keys and values."""
    start, stop = solution.outputs[0].box(call.group.rank)[-3]
    run = call.bind(call.func)

    def on_shards(shards: list[Any]) -> Tensor:
        query = shards[call.slot("query")]
        if start == stop:
            return query.new_empty(solution.outputs[0].local_shape(call.group.rank))
        wanted = torch.arange(start, stop, device=query.device) // group_size
        for slot in call.slot("key"), call.slot("value"):
            shards[slot] = shards[slot].index_select(-3, wanted)
        return run(shards)

    return call.unbind(on_shards)
