"""Gives the graph of a parallel model the collectives of eager mode, whichever back end then compiles it.

A traced layer reduces its sum at once. This does what pending sums and the deferred add do in eager mode: it puts each
reduction off while it can, and then fuses it with the norm that follows.
"""

import zlib
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from sharded import compat, dynamo, features
from sharded.features import Feature
from sharded.fx.compiling.layer_ops import join, layer_sum
from sharded.fx.compiling.padded_ops import PADDED
from sharded.fx.compiling.parts import keep_parts_split
from sharded.fx.compiling.rules import keeps_pending
from sharded.fx.flow import is_idle_dropout
from sharded.fx.fusion import MOVES_TOKENS, fused
from sharded.fx.library import COLLECTIVES, NOT_CAPTURED, TWINS, group_named
from sharded.fx.nodes import first, follow_with, group_name, is_size_query, name_of, recorded, replace, tensor_of
from sharded.fx.passes import rewrite
from sharded.fx.sizes import memory_order

_NUMBER = "sharded_join_number"  # which tells joins of one shape apart


def fuse_model(module: GraphModule) -> None:
    for number, node in enumerate(module.graph.find_nodes(op="call_function", target=join)):
        node.meta[_NUMBER] = number
    for dropout in filter(is_idle_dropout, module.graph.nodes):
        replace(dropout, first(dropout))
    keep_parts_split(module.graph)
    _put_off_sums(module.graph)
    for pattern in 1, 3:
        rewrite(module.graph, pattern, min_tokens=0, only=layer_sum)
    graph = fused(module.graph)
    for node in graph.nodes:
        if node.meta.get(MOVES_TOKENS):
            node.target = PADDED[node.target]
    _let_ranks_compare(graph)
    values = compat.tree_leaves([recorded(node) for node in graph.nodes if node.op != "placeholder"])
    tensors = [each for each in values if isinstance(each, Tensor)]
    devices = {each.device for each in tensors if not each.is_cpu}
    if not any(each.requires_grad for each in tensors) and all(_stays_on(devices, node) for node in graph.nodes):
        for node in graph.nodes:
            node.target = TWINS.get(node.target, node.target)
    elif devices:
        features.require(Feature.CUDA_GRAPHS)
        dynamo.keep_out_of_cuda_graphs(NOT_CAPTURED)
    module.graph = graph


def _stays_on(devices: set[torch.device], node: Node) -> bool:
    """Whether all that the node sends from these devices travels without the host, so that a graph can replay it."""
    if not devices or node.target not in TWINS or name_of(node) not in NOT_CAPTURED:
        return True
    parameters = [each.name for each in compat.op_schema(node.target).arguments]
    arguments: dict[str, Any] = dict(zip(parameters, node.args, strict=False)) | node.kwargs
    connection = group_named(arguments["group_name"]).connection
    return not connection.checks and all(each.type in connection.c10d.names for each in devices)


def _let_ranks_compare(graph: Graph) -> None:
    """Code that acts on one rank alone, such as a hook that keeps a tensor, may leave that rank other collectives.

    One rank may compile again by itself, so they are compared at each call, along with the model's inputs.
    """
    collectives = [(name_of(node), node.meta.get(_NUMBER)) for node in graph.nodes if node.target in COLLECTIVES]
    check = next((node for node in graph.nodes if name_of(node) == "sharded::_check_inputs"), None)
    if check is not None:
        check.args = *check.args, f"{len(collectives)} with checksum {zlib.crc32(repr(collectives).encode()):08x}"


def _put_off_sums(graph: Graph) -> None:
    """Moves each sum past the linear ops that alone read it, so that two sums which are added become one."""
    for node in graph.nodes:
        if sums := _sums_through(node):
            follow_with(node, layer_sum, group_name(sums[0]))
            for earlier in sums:
                replace(earlier, first(earlier))


def _sums_through(node: Node) -> list[Node]:
    """The sums among a node's operands, if it may as well run on their terms."""
    sums = [each for each in node.all_input_nodes if each.target is layer_sum]
    result = tensor_of(node)
    if len(set(map(group_name, sums))) != 1 or result is None or memory_order(result):  # a sum is contiguous
        return []
    for each in sums:
        is_read_elsewhere = any(user is not node and not is_size_query(user) for user in each.users)
        if is_read_elsewhere or tensor_of(each).dtype is not result.dtype:
            return []
    return sums if keeps_pending(node, sums) else []
