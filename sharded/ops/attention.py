"""This is scaled dot-product attention, with grouped queries and masks."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.dispatch.call import Call, Operand, Step
from sharded.dispatch.recording import in_terms_of_other_ops
from sharded.dispatch.registry import rule
from sharded.dispatch.steps import LocalOp, by_signature
from sharded.errors import NoRule
from sharded.kernels import autocast
from sharded.kernels.attention import causal_from, finish, merge, partial_attention, scale_for
from sharded.layout import Layout
from sharded.layout.attention import HEAD, TOKEN, Attention, Way
from sharded.layout.signatures import OpSignature, Solution
from sharded.ops.reduction import widened
from sharded.tensor.form import Form, dense_strides, dim_order
from sharded.tensor.sharded_tensor import ShardedTensor, moved_copy, rounded
from sharded.tensor.state import form_of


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
    """A split by batch, or by head in whole KV groups, needs no communication. A split by token takes the
    [cheapest of three ways](tensors.md#long-sequences). With dropout, it communicates as its products and its
    softmax do.
    """
    if len(call.operands) != 3 + (attn_mask is not None):
        raise NoRule
    if attn_mask is not None and attn_mask.subclass and _is_causal_bias(attn_mask.subclass):
        return in_terms_of_other_ops(call.bind(_with_causal_bias))
    if dropout_p:
        call.rehearse(lambda name, operand: operand.meta().to(_after_autocast(operand)))  # which passes meta tensors by
        return in_terms_of_other_ops(call.bind(partial(_with_dropout, _after_autocast(query))))
    has_heads = min(query.ndim, key.ndim, value.ndim) > 2
    grouped = enable_gqa and has_heads and not query.shape[-3] == key.shape[-3] == value.shape[-3]
    if grouped and (not key.shape[-3] or query.shape[-3] % key.shape[-3] or key.shape[-3] != value.shape[-3]):
        raise NoRule
    heads, kv_heads = ("... head", "... kv_head") if grouped else ("...", "...")
    inputs = {
        "query": f"{heads} query_token width",
        "key": f"{kv_heads} key_token width",
        "value": f"{kv_heads} key_token value_width",
        "attn_mask": f"{heads} query_token key_token",
    }
    has_two_masks = is_causal and attn_mask is not None  # which only some of torch's kernels take
    signature = OpSignature(
        inputs,
        [f"{heads} query_token value_width"],
        whole="value_width query_token" if has_two_masks else "value_width",
        broadcast="attn_mask",
        saved=f"{' '.join(inputs)} result",
    )
    layouts = {name: operand.layout for name, operand in call.operands.items()}
    group_size = query.shape[HEAD] // key.shape[HEAD] if grouped else 1
    problem = Attention(call.op, signature, layouts, is_causal, group_size)
    solution = problem.solved(layouts)
    result = solution.outputs[0]  # whichever way is taken, so that the result's type never depends on that
    way = (not has_two_masks and problem.cheapest_way(result)) or Way(solution)
    if way.cuts:
        return in_terms_of_other_ops(_in_rounds(call, query.shape[HEAD], way.cuts, result))
    local = _local_op(call, problem, way.solution, {"scale": scale, "enable_gqa": enable_gqa})
    step = by_signature(call, signature, local, solution=way.solution, rehearse=_with_whole_heads, wide=True)
    return step if way.solution.outputs[0] is result else _moving_its_result(call, step, result)


def _with_whole_heads(name: str, operand: Operand) -> Tensor:
    """Which of a GPU's kernels take a call depends on the width of a head."""
    return operand.miniature(() if name == "attn_mask" else [operand.ndim - 1])


def _moving_its_result(call: Call, step: Any, layout: Layout) -> Step:
    def run(attend: Step, values: Sequence[Any]) -> Tensor:
        result = attend(values)
        return moved_copy(result, Form(call.group, layout, result.stride()), call.op)

    moving: Any = partial(run, step)
    moving.recorded = partial(run, step.recorded)
    return moving


def _in_rounds(call: Call, heads: int, cuts: Sequence[int], layout: Layout) -> Step:
    """Each run of heads is a call of its own, which takes the way that suits it."""
    attend, order = call.bind(call.func), dim_order(call.rehearse(_with_whole_heads)[0].stride())
    form = Form(call.group, layout, dense_strides(layout.shape, order))
    with_heads = [call.slot(name) for name, each in call.operands.items() if each.shape[HEAD:TOKEN] not in ((), (1,))]

    def results_of_rounds(values: Sequence[Any]) -> list[Tensor]:
        rounds = [list(values) for _ in range(len(cuts) + 1)]
        for slot in with_heads:
            count = values[slot].shape[HEAD]
            parts = values[slot].split([(b - a) * count // heads for a, b in pairwise([0, *cuts, heads])], HEAD)
            for arguments, part in zip(rounds, parts, strict=True):
                arguments[slot] = part
        return [attend(arguments) for arguments in rounds]

    def step(values: Sequence[Any]) -> Tensor:
        joined = torch.cat([each.permute(order) for each in results_of_rounds(values)], order.index(len(order) + HEAD))
        result = joined.movedim(list(range(len(order))), order)
        if type(result) is ShardedTensor and form_of(result) is form:
            return result
        return moved_copy(result, form, call.op)

    return step


def _local_op(call: Call, problem: Attention, solution: Solution, options: dict[str, Any]) -> LocalOp | None:
    """None if torch's own op is right on the shards."""
    (output,), keys, size = solution.outputs, solution.inputs["key"], problem.group_size
    straddles = size > 1 and output.splits[HEAD] and not keys.splits[HEAD]
    has_later_queries = problem.is_causal and output.splits[TOKEN]
    if not (keys.splits[TOKEN] or has_later_queries or (straddles and keys.shape[HEAD] > 1)):
        return None
    rank, slots = call.group.rank, [call.slot(name) for name in ("query", "key", "value")]
    box, shape = output.box(rank), output.local_shape(rank)
    if keys.splits[TOKEN]:
        offset = box[TOKEN][0] - keys.box(rank)[TOKEN][0] if problem.is_causal else None
        attend = _on_own_keys(call, keys, slots, offset, options["scale"])
    elif has_later_queries:
        attend = lambda shards: causal_from(box[TOKEN][0], *(shards[slot] for slot in slots), **options)  # noqa: E731
    else:
        attend = call.bind(call.func)

    def on_shards(shards: list[Any]) -> Tensor:
        query = shards[slots[0]]
        if 0 in shape:
            return query.new_empty(shape)
        if straddles:
            for slot in slots[1:]:
                shards[slot] = with_own_kv_heads(shards[slot], box[HEAD], size)
        return attend(shards)

    return lambda solution: call.unbind(on_shards)


def with_own_kv_heads(all_heads: Tensor, query_heads: tuple[int, int], group_size: int) -> Tensor:
    """For a rank that has only a part of a KV group: each of its query heads picks its own keys or values."""
    return all_heads.index_select(HEAD, torch.arange(*query_heads, device=all_heads.device) // group_size)


def _on_own_keys(call: Call, keys: Layout, slots: list[int], causal_offset: int | None, scale: float | None) -> Step:
    group = call.across(keys, TOKEN).group
    mask_slot = call.slot("attn_mask") if "attn_mask" in call.operands else None

    def attend(shards: Sequence[Any]) -> Tensor:
        query, key, value = (shards[slot] for slot in slots)
        own = partial_attention(
            query, key, value, None if mask_slot is None else shards[mask_slot], causal_offset, scale
        )
        of_ranks = list(group.stack(own.detach(), call.op))
        of_ranks[group.rank] = own  # all ranks get the same gradient, and each takes it back to its own keys
        return finish(reduce(merge, of_ranks)).to(query.dtype)

    return attend


def _after_autocast(operand: Operand) -> torch.dtype:
    is_cast = operand.dtype.is_floating_point and operand.dtype is not torch.float64
    if is_cast and compat.is_autocast_on() and torch.is_autocast_enabled(operand.device.type):
        return torch.get_autocast_dtype(operand.device.type)
    return operand.dtype


def _is_causal_bias(kind: type) -> bool:
    from torch.nn.attention.bias import CausalBias  # it imports Dynamo

    return issubclass(kind, CausalBias)


def _with_causal_bias(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Such a mask only describes its values, so it can't be cut into shards."""
    if is_causal:
        raise ValueError("CausalBias should not be used with causal=True")
    rows, keys, mask = attn_mask.seq_len_q, attn_mask.seq_len_kv, None
    if rows != keys and attn_mask.variant.name == "LOWER_RIGHT":
        mask = torch.ones(rows, keys, dtype=torch.bool, device=query.device).tril(keys - rows)
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, dropout_p, mask is None, **options)


@autocast.blind
def _with_dropout(
    dtype: torch.dtype,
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
    """Spelled out, so that the mask is drawn for all heads as one process would draw it on the CPU.

    As torch does, it computes in fp32 or wider, and rounds only the result to `dtype`.
    """
    query, key, value = (each.to(dtype).to(widened(dtype)) for each in (query, key, value))
    if enable_gqa:
        key, value = (
            each.unsqueeze(-3).expand(*each.shape[:-2], query.shape[-3] // each.shape[-3], -1, -1).flatten(-4, -3)
            for each in (key, value)
        )
    scores = (query * scale_for(query, scale)) @ key.mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype is torch.bool else scores + attn_mask
    sees_nothing = (scores == -torch.inf).all(-1, keepdim=True)  # such a row gets zeros
    weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    result = torch.nn.functional.dropout(weights, dropout_p).to(value.dtype) @ value
    return result if result.dtype is dtype else rounded(result, dtype, "scaled_dot_product_attention")
