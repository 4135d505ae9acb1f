"""Releases CUDA graphs before their process group. NCCL can't shut down while a graph that captured it is alive."""

from typing import Any

import torch
import torch.distributed as dist

from sharded import compat
from sharded.comm.group import group_of

_compiled_groups: set[str] = set()
_shut_down = dist.ProcessGroup.shutdown


def note_compiled(group_name: str) -> None:
    """Says that a graph which is being compiled has collectives of this group."""
    if group_of(compat.resolve_process_group(group_name)).connection.c10d.has_nccl:
        _compiled_groups.add(group_name)
        # `destroy_process_group` has no hook, but calls this method.
        dist.ProcessGroup.shutdown = _release_and_shut_down  # type: ignore[method-assign]


def _release_and_shut_down(self: Any) -> None:
    if self.group_name in _compiled_groups:
        _compiled_groups.clear()
        torch.compiler.reset()
    _shut_down(self)
