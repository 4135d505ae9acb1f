"""Notices a write to a plain tensor after a ShardedTensor has got a part of it as its `.data`.

A version counter won't do, since each `.data` of a tensor has its own. So the memory is marked as copy-on-write, which
copies nothing. Torch drops that mark at any access that may write, and only then are the values compared.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from sharded import compat
from sharded.comm.agreement.fingerprints import checksum
from sharded.kernels.modes import unobserved
from sharded.tensor.watch import Watch

_memories: weakref.WeakValueDictionary[int, _Memory] = weakref.WeakValueDictionary()  # by storage


@contextmanager
def watching(tensor: Tensor) -> Iterator[Watch]:
    """The block may read the tensor in any way, and the watch starts at its end."""
    for each in list(_memories.values()):  # or a loop over a model's weights would keep them all whole
        each.release_if_unused()
    memory = _memories.setdefault(compat.storage_id(tensor), _Memory())
    memory.compare_if_touched()
    watch = _PlainWatch(tensor, memory)
    yield watch
    memory.mark()


class _PlainWatch(Watch):
    @unobserved
    def __init__(self, tensor: Tensor, memory: _Memory) -> None:
        super().__init__()
        self.tensor: Tensor | None = tensor.data  # held, since it may be written and then dropped
        self._memory, self._checksum = memory, checksum(tensor)
        memory.watches.add(self)

    @unobserved
    def compare(self) -> None:
        if self.tensor is not None and not self.was_written:
            self.was_written = checksum(self.tensor) != self._checksum

    def is_stale(self) -> bool:
        if self._memory.takes_marks:
            self._memory.compare_if_touched()
        else:
            self.compare()
        return self.was_written

    def is_over(self) -> bool:
        self._memory.release_if_unused()
        return self.tensor is None


class _Memory:
    """Several tensors may have got parts of one storage, as from `vector_to_parameters`."""

    def __init__(self) -> None:
        self.watches: weakref.WeakSet[_PlainWatch] = weakref.WeakSet()
        self.takes_marks = False  # NumPy's memory doesn't, nor does a mapped file

    def _tensor(self) -> Tensor | None:
        return next((each.tensor for each in self.watches), None)

    @unobserved
    def mark(self) -> None:
        if (tensor := self._tensor()) is not None:
            self.takes_marks = compat.mark_copy_on_write(tensor)

    def compare_if_touched(self) -> None:
        if self.takes_marks and (tensor := self._tensor()) is not None and not compat.is_copy_on_write(tensor):
            for watch in self.watches:
                watch.compare()
            self.mark()

    def release_if_unused(self) -> None:
        if (tensor := self._tensor()) is not None and compat.is_held_by_at_most(tensor, len(self.watches)):
            del _memories[compat.storage_id(tensor)]
            for watch in self.watches:
                watch.is_stale()
            for watch in self.watches:
                watch.tensor = None
