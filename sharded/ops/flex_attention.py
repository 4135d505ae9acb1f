"""This is `torch.nn.attention.flex_attention`. Its `score_mod` and `mask_mod` get the indices of the whole tensors."""

from functools import lru_cache, partial, reduce
from typing import Any

from torch import Tensor

from sharded import compat, features
from sharded.comm import Group, subgroup_of
from sharded.dispatch.call import Call
from sharded.dispatch.noting import noting
from sharded.dispatch.recording import needs_of
from sharded.dispatch.registry import REGISTRY, Registration, route
from sharded.features import Feature
from sharded.kernels import autocast
from sharded.kernels.attention import merge
from sharded.kernels.flex_attention import Flex, as_partial, attend_in_box, from_partial, is_number
from sharded.layout import Layout
from sharded.layout.attention import HEAD, TOKEN, Attention, Way
from sharded.layout.signatures import OpSignature, Solution
from sharded.ops.attention import with_own_kv_heads
from sharded.tensor.form import Form, dense_strides, dim_order
from sharded.tensor.regions import Results, enter, leave
from sharded.tensor.sharded_tensor import ShardedTensor, moved_copy, wrap_result

_OP = "flex_attention"
_NAMES = "query", "key", "value"


def flex_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any) -> Any:
    """As `scaled_dot_product_attention`, with any block mask. On the CPU, keys that are split by token stay so only if
    the log-sum-exp is asked for. A ShardedTensor that a mod captures is gathered.
    """
    features.require(Feature.FLEX_ATTENTION)
    flex = Flex(*args)
    flex = flex._replace(block_mask=compat.tree_map_only(ShardedTensor, ShardedTensor.full_tensor, flex.block_mask))
    blocks = [each for each in flex.block_mask if isinstance(each, Tensor)]
    captured = [each for each in (*flex.score_captures, *flex.mask_captures) if isinstance(each, Tensor)]
    if not any(isinstance(each, ShardedTensor) for each in (query, key, value, *captured)):  # only the mask was split
        return compat.flex_attention(query, key, value, *flex)
    compared = {"captured": [each for each in captured if not is_number(each)], "numbers in the mods": flex.numbers()}
    return _noted(partial(_attend, flex, captured), query, key, value, block_mask=blocks, scale=flex.scale, **compared)


_noted = noting(_OP, lambda attend, *operands, **_: attend(operands))


def _attend(flex: Flex, captured: list[Tensor], operands: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    call = Call(_OP, compat.flex_attention, _NAMES, (*operands, *captured), {}, writes=False, lists=False)
    group, query = call.group, call.operands["query"]
    # Compiled kernels compute a statistic only if these options ask for it, and on the CPU they never can.
    are_wanted = True, flex.options.get("OUTPUT_LOGSUMEXP", True), flex.options.get("OUTPUT_MAX", True)
    has_log_sum = (are_wanted[1] or query.device.type == "cuda") and flex.options.get("BACKEND") != "FLASH"
    way, result = _plan(*(call.operands[name].layout for name in _NAMES), has_log_sum and not are_wanted[2])

    wholes = {name: each.layout.whole() for name, each in call.operands.items()}
    tensors = dict(zip(call.names, (*operands, *captured), strict=True))
    token, parts = enter(group, _OP, needs_of(tensors, way._replace(inputs=wholes | way.inputs), group.rank))
    work = partial(_on_shards, group, way, flex.capturing(parts[3:]), *parts[:3])
    # An index that is out of range may occur on one rank alone. On a GPU that ends the process anyway.
    may_fail = query.device.type == "cpu" and any(each.ndim for each in captured)
    computed = group.run_on_all(_OP, work) if may_fail else work()
    if way.inputs["key"].splits[TOKEN]:
        computed = _merged(group, way.inputs["key"], *computed)

    order = [*(dim for dim in dim_order(query.strides) if dim != 3), 3]
    wanted = [at for at in range(3) if are_wanted[at]]
    found, homes = ([_forms(group, layout, order)[at] for at in wanted] for layout in (way.outputs[0], result))

    def build(*parts: Tensor) -> list[Tensor]:
        return [wrap_result(form.arrange(part), form) for part, form in zip(parts, found, strict=True)]

    layouts, saved = [form.layout for form in found], list(tensors.values())
    linked = leave(group, _OP, token, Results([computed[at] for at in wanted], layouts, build, saved, [0]))
    results = [parts[0].new_empty(0)] * 3
    for at, tensor, form, home in zip(wanted, linked, found, homes, strict=True):
        results[at] = tensor if form is home else moved_copy(tensor, home, _OP)
    return results[0], results[1], results[2].detach()


@lru_cache(maxsize=256)
def _plan(query: Layout, key: Layout, value: Layout, may_merge: bool) -> tuple[Solution, Layout]:
    """How the work is shared, and how the result then lies."""
    if key.shape[0] not in (1, query.shape[0]):
        raise RuntimeError(f"{_OP}: key has {key.shape[0]} batches, but query has {query.shape[0]}")
    size = query.shape[HEAD] // key.shape[HEAD]
    heads, kv_heads = ("... head", "... kv_head") if size > 1 else ("...", "...")
    patterns = f"{heads} query_token width", f"{kv_heads} key_token width", f"{kv_heads} key_token value_width"
    signature = OpSignature(
        dict(zip(_NAMES, patterns, strict=True)), [f"{heads} query_token value_width"], whole="value_width"
    )
    layouts = dict(zip(_NAMES, (query, key, value), strict=True))
    problem = Attention(_OP, signature, layouts, False, size)
    solution = problem.solved(layouts)
    return (problem.cheapest_way(solution.outputs[0], may_merge) or Way(solution)).solution, solution.outputs[0]


def _on_shards(group: Group, way: Solution, flex: Flex, query: Tensor, key: Tensor, value: Tensor) -> tuple:
    (output,), keys = way.outputs, way.inputs["key"]
    box = [*output.box(group.rank)[:3], keys.box(group.rank)[TOKEN]]
    size = output.shape[HEAD] // keys.shape[HEAD]
    if output.splits[HEAD] and not keys.splits[HEAD] and keys.shape[HEAD] > 1:
        key, value = (with_own_kv_heads(each, box[1], size) for each in (key, value))
    if keys.splits[TOKEN]:
        flex = flex._replace(options=flex.options | {"OUTPUT_LOGSUMEXP": True, "ROWS_GUARANTEED_SAFE": False})
    return attend_in_box(query, key, value, flex, box)


@autocast.blind
def _merged(group: Group, keys: Layout, out: Tensor, log_sum: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    across = subgroup_of(group, keys.grid, keys.axes_of([TOKEN])).group
    own = as_partial(out, log_sum)
    of_ranks = list(across.stack(own.detach(), _OP))
    of_ranks[across.rank] = own  # all ranks get the same gradient, and each takes it back to its own keys
    whole, whole_log_sum = from_partial(reduce(merge, of_ranks))
    return whole.to(out.dtype), whole_log_sum.to(log_sum.dtype)


def _forms(group: Group, result: Layout, order: list[int]) -> tuple[Form, ...]:
    """Of the result, whose dims lie in memory in that order, and of the two statistics."""
    rows = Form(group, Layout(result.grid, result.shape[:3], result.splits[:3]))
    return Form(group, result, dense_strides(result.shape, order)), rows, rows


route(compat.flex_attention, flex_attention, flex_attention)
REGISTRY.append(Registration(_OP, compat.flex_attention, flex_attention))
