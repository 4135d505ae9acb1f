"""What accelerate's processes exchange and load. A replica has its first rank's values, and counts once."""

import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from sharded import compat
from sharded.comm import Group
from sharded.errors import DifferentInputs, ShardingError
from sharded.models.files.one_writer import is_writing
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.training import world
from sharded.training.replicas import Replicas

_shares: WeakKeyDictionary[Any, tuple[int, int]] = WeakKeyDictionary()  # of the data, as each loader was prepared


def first_ranks(value: Any, group: Group, op: str) -> Any:
    """Rank 0's value, of any type. Its tensors travel by themselves, so those on a GPU stay there."""
    if group.size == 1:
        return value
    import cloudpickle  # only here, as in launch/interactive.py

    stream, tensors = io.BytesIO(), []

    class Sender(cloudpickle.Pickler):
        def persistent_id(self, each: Any) -> tuple | None:
            if type(each) is not Tensor or each.layout is not torch.strided or each.is_nested or each.is_meta:
                return None
            tensors.append(each.detach())
            return each.shape, each.dtype, each.device.type

    class Receiver(pickle.Unpickler):
        def persistent_load(self, description: Any) -> Tensor:
            shape, dtype, kind = description
            return group.broadcast(torch.empty(shape, dtype=dtype, device=group.locate(torch.device(kind))), 0, op)

    if group.rank == 0:
        Sender(stream).dump(value)
    length = group.all_gather_json(stream.tell(), op)[0]
    text = torch.frombuffer(bytearray(stream.getvalue().ljust(length)), dtype=torch.uint8)
    text = group.broadcast(text, 0, op)
    for tensor in tensors:
        group.broadcast(tensor, 0, op)
    return Receiver(io.BytesIO(text.numpy().data)).load() if group.rank else value


@contextmanager
def _as_whole_world(replicas: Replicas, op: str) -> Iterator[None]:
    """Code that takes no group then runs between the replicas. The meeting first lets any rank's error through."""
    everyone = dist.group.WORLD
    if replicas.count > 1:
        if not is_writing.get():  # as in a hook of a save, which only the replicas' first ranks run
            replicas.meet(op)
        dist.group.WORLD = replicas.across.process_group
    try:
        yield
    finally:
        dist.group.WORLD = everyone


def _is_between_replicas(replicas: Replicas) -> bool:
    return dist.get_world_size() < replicas.count * replicas.group.size


def between_replicas(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Goes round a function that talks to all processes."""
    replicas, op = world.followed(), original.__name__
    if not replicas or _is_between_replicas(replicas):
        return original(*args, **kwargs)
    with _as_whole_world(replicas, op):
        return original(*args, **kwargs)


def exchange(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """As `between_replicas`, for one whose result must be the same on all ranks, as rewards must."""
    if (replicas := world.followed()) and not (_is_between_replicas(replicas) or is_writing.get()):
        whole = compat.tree_map_only(ShardedTensor, ShardedTensor.full_tensor, (args, kwargs))
        args, kwargs = first_ranks(whole, replicas.group, original.__name__)
    return between_replicas(original, *args, **kwargs)


def broadcast(original: Callable[..., Any], /, tensor: Any, from_process: int = 0) -> Any:
    result = exchange(original, tensor, from_process)
    for own, sent in zip(compat.tree_leaves(tensor), compat.tree_leaves(result), strict=False):
        if own is not sent and isinstance(own, Tensor) and isinstance(sent, Tensor) and own.shape == sent.shape:
            own.detach().copy_(sent)
    return result


def broadcast_object_list(original: Callable[..., Any], /, object_list: list, from_process: int = 0) -> list:
    if (result := exchange(original, object_list, from_process)) is not object_list:
        object_list[:] = result
    return object_list


def check_trigger(original: Callable[..., bool], accelerator: Any) -> bool:
    """Any rank may have set it."""
    if (replicas := world.followed()) and any(replicas.meet("check_trigger", bool(accelerator.flag_tensor))):
        accelerator.set_trigger()
    return original(accelerator)


def prepare_loader(original: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    loader = original(accelerator, *args, **kwargs)
    _shares.setdefault(loader, (accelerator.process_index, accelerator.num_processes))
    return loader


def check_share(loader: Any, state: Any) -> None:
    """A replica would otherwise see only its first rank's share of the data."""
    if (share := _shares.get(loader)) and share != (state.process_index, state.num_processes):
        raise ShardingError(
            f"a data loader was prepared for {share[1]} processes, but there are now {state.num_processes}, since the "
            "ranks of a split model count as one; prepare the loader together with its model, or after it"
        )


def batches(original: Callable[..., Iterator[Any]], loader: Any) -> Iterator[Any]:
    """Whatever a dataset or a collator draws from, the ranks of a replica get the same batches."""
    if not (replicas := world.followed()):
        return original(loader)
    check_share(loader, world.state())
    return _first_ranks_batches(original(loader), replicas.group)


def _first_ranks_batches(own: Iterator[Any], group: Group) -> Iterator[Any]:
    op = "the data loader"
    while True:
        batch = next(own, group)
        if len(set(group.all_gather_json(batch is group, op))) > 1:
            raise DifferentInputs(f"{op} has ended on some ranks of a split model, but not on all")
        if batch is group:
            return
        yield first_ranks(batch, group, op)
