"""Gives each buffer of a recording its place. One that is no longer needed makes room for a later one."""

from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor

from sharded import compat
from sharded.replay.calls import Buffer, Call, View


class Memory:
    """It doesn't keep the `borrowed` addresses alive, so that a recording never holds a model's old weights."""

    def __init__(self, calls: list[Call], lasting: list[View], borrowed: Collection[int]) -> None:
        self._borrowed, self.nbytes = borrowed, 0
        self._storages: dict[Buffer, torch.UntypedStorage] = {}
        self._tensors: dict[View, Tensor] = {}
        for view in lasting:
            self._storage(view.buffer)
        used = [dict.fromkeys(each.buffer for each in call.operands + call.outputs) for call in calls]
        last_uses = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
        reusable = {each for each in last_uses if each.storage is None and each not in self._storages}
        free: dict[tuple, list[torch.UntypedStorage]] = defaultdict(list)
        for index, buffers in enumerate(used):
            for buffer in buffers:
                if (
                    buffer in reusable
                    and buffer not in self._storages
                    and (spare := free[buffer.nbytes, buffer.device])
                ):
                    self._storages[buffer] = spare.pop()
                self._storage(buffer)
            for buffer in buffers:
                if buffer in reusable and last_uses[buffer] == index:
                    free[buffer.nbytes, buffer.device].append(self._storages[buffer])

    def tensor(self, view: View) -> Tensor:
        if view not in self._tensors:
            self._tensors[view] = view.on(self._storages[view.buffer])
        return self._tensors[view]

    def _storage(self, buffer: Buffer) -> None:
        if buffer in self._storages:
            return
        storage = buffer.storage
        if storage is None:
            storage = torch.zeros(buffer.nbytes, dtype=torch.uint8, device=buffer.device).untyped_storage()
            self.nbytes += buffer.nbytes
        elif storage.data_ptr() in self._borrowed:
            storage = compat.storage_at(storage.data_ptr(), buffer.device, buffer.nbytes)
        self._storages[buffer] = storage
