"""Keeps a group's CUDA graphs, and releases them before it. NCCL can't shut down while a graph of it is alive."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

import torch

from sharded import features
from sharded.comm.group import Group, raise_unread_differences
from sharded.dynamo import GraphTrees
from sharded.features import Feature

_trees: dict[str, GraphTrees] = {}  # by the name of each group that may be in a CUDA graph
_captured: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # the name of each graph's group


def note_compiled(group: Group) -> GraphTrees:
    """Says that a CUDA graph may come to hold collectives of this group."""
    features.require(Feature.CUDA_GRAPHS)
    return _trees.get(group.name) or _trees.setdefault(group.name, GraphTrees())


def graphs_of(group: Group) -> AbstractContextManager[None]:
    """Compiled code that runs inside shares its graphs and their memory, whichever threads take turns at it."""
    return note_compiled(group).in_this_thread()


def release_with(group: Group, graph: Any) -> None:
    """For a `torch.cuda.CUDAGraph` of our own. It needs `Feature.CAPTURING`."""
    _captured[graph] = group.name


def release_and_shut_down(shut_down: Callable[[Any], None], process_group: Any) -> None:
    for graph, name in list(_captured.items()):
        if name == process_group.group_name:
            graph.reset()
    if _trees and process_group.group_name in _trees:
        while _trees:  # all of them, since the reset drops all compiled code
            _trees.popitem()[1].release()
        torch.compiler.reset()
    try:
        raise_unread_differences()
    finally:
        shut_down(process_group)
