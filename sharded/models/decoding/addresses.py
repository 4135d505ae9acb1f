"""Makes all ranks record a decode step's CUDA graph together, or replay one that they recorded together.

NCCL needs that. But torch records again when a cache lies at new addresses, and each `generate` makes a new cache.
One rank's allocator may put that where an earlier one lay, while another rank's doesn't.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.comm import Group

_ALIGNMENT = 512  # bytes, as CUDA's allocator gives


class CacheAddresses:
    def __init__(self, group: Group) -> None:
        self._group, self._calls = group, 0
        # For each layer of the cache: the call in which it first lay at some addresses.
        self._first_calls: dict[int, dict[tuple[int, ...], int]] = defaultdict(dict)

    def align(self, layers: Sequence[Any]) -> None:
        """Afterwards, each layer lies where it did in the same earlier call on all ranks, or in a new place on all."""
        self._calls += 1
        tensors = [_tensors_of(layer) for layer in layers]
        own = [self._first_calls[index].get(_addresses(each)) for index, each in enumerate(tensors)]
        reports = self._group.all_gather_json(own, "the addresses of the cache")
        for index, each in enumerate(tensors):
            known = self._first_calls[index]
            is_replayed = own[index] and all(report[index : index + 1] == [own[index]] for report in reports)
            # Another tensor's new address is not enough, since the step may not use that tensor.
            taken = {addresses[0] for addresses in known if addresses}
            if each and not is_replayed and _addresses(each)[0] in taken:
                _move(each[0], taken)
            known.setdefault(_addresses(each), self._calls)


def _tensors_of(layer: Any) -> list[Tensor]:
    """The largest comes first, since a step is sure to use that one."""
    tensors = [each for each in compat.tree_leaves(vars(layer)) if type(each) is Tensor and each.numel()]
    return sorted(tensors, key=lambda each: -each.nbytes)


def _addresses(tensors: list[Tensor]) -> tuple[int, ...]:
    return tuple(each.untyped_storage().data_ptr() for each in tensors)


def _move(tensor: Tensor, taken: set[int]) -> None:
    """In place, to an address that is not among these. With room for one more start than there are, one is free."""
    old, spare = tensor.untyped_storage(), _ALIGNMENT * len(taken)
    room = torch.UntypedStorage(old.nbytes() + spare, device=tensor.device)
    start = next(each for each in range(0, spare + 1, _ALIGNMENT) if room.data_ptr() + each not in taken)
    new = room[start : start + old.nbytes()]
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.set_(new.copy_(old), tensor.storage_offset(), tensor.shape, tensor.stride())
