"""Tells a copy, such as a snapshot, that the memory which it was copied from has been written."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.kernels.modes import unobserved


class Watch:
    """All snapshots that were taken of one buffer since its last write share one."""

    def __init__(self, owner: Any = None) -> None:
        self.owner = weakref.ref(owner) if owner else lambda: None  # the AliasState of that buffer
        self.was_written = False  # by an op, which all ranks run
        self._followed: list[Tensor] = []
        self._has_changed: dict[int, Callable[[], bool]] = {}  # by storage

    @unobserved
    def follow(self, buffer: Tensor) -> None:
        """For a plain tensor that the user holds, and so may write without our knowing."""
        key = compat.storage_id(buffer)
        if key in self._has_changed or buffer.is_meta:
            return
        self._followed.append(buffer)
        if not buffer.is_inference():
            version = compat.version(buffer)
            self._has_changed[key] = lambda: compat.version(buffer) != version
            return
        # An inference tensor has no version counter.
        memory = buffer.new_empty(0, dtype=torch.uint8).set_(buffer.untyped_storage())
        before = memory.clone()
        self._has_changed[key] = unobserved(lambda: not torch.equal(memory, before))

    def is_stale(self) -> bool:
        return self.was_written or any(has_changed() for has_changed in self._has_changed.values())

    def is_over(self) -> bool:
        """Whether nothing is left that could write the buffer."""
        return self.owner() is None and all(compat.is_held_by_at_most(each, 1) for each in self._followed)
