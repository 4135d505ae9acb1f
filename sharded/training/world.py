"""Makes accelerate, and so every trainer, count the ranks of one split model as one process.

Accelerate keeps one state for the whole program. It follows the model that it was last given, while that lives, and
else the one that was split last. Scripts read the number of processes as soon as they have a model.
"""

import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist
from torch import nn

from sharded.comm import Group
from sharded.errors import ShardingError
from sharded.models.files.one_writer import is_writing
from sharded.nn.weights import group_of_model
from sharded.training.replicas import Replicas, replicas_of

_OWN_VALUES = "_without_split_model"  # kept in accelerate's state, so that resetting that ends the following
_PLAIN_KINDS = ("NO", "MULTI_CPU", "MULTI_GPU")  # any other brings an engine of its own


@dataclass
class _Models:
    given: Callable[[], nn.Module | None] = lambda: None
    split_last: Callable[[], nn.Module | None] = lambda: None
    group: Callable[[], Group | None] = lambda: None  # of the one that is followed
    in_use: list[nn.Module] = field(default_factory=list)  # the split ones of a trainer that is at work


_models = _Models()


def _states() -> list[dict[str, Any]]:
    """Those of accelerate's two shared dicts that are in use."""
    module = sys.modules.get("accelerate.state")
    kinds = [getattr(module, name, None) for name in ("PartialState", "AcceleratorState")]
    return list(filter(None, (getattr(kind, "_shared_state", None) for kind in kinds)))


def state() -> Any:
    return sys.modules["accelerate.state"].PartialState()


def followed() -> Replicas | None:
    """None while accelerate is as it would be without us."""
    states, group = _states(), _models.group()
    return replicas_of(group) if group and states and _OWN_VALUES in states[0] else None


def note_split(model: nn.Module) -> None:
    _models.split_last = ref(model)
    if group_of_model(_models.given()):
        _models.given = lambda: None
    _follow_what_lives(model)


def give(objects: Iterable[Any]) -> Replicas | None:
    """For a tool that is about to use the models among these. If one is split, all ranks in its group work alike."""
    models = [each for each in (*objects, *_models.in_use) if isinstance(each, nn.Module)]
    split = [each for each in models if group_of_model(each)]
    if len({tuple(group.global_ranks) for group in filter(None, map(group_of_model, split))}) > 1:
        raise ShardingError("models that train together must be split over the same ranks")
    if models:
        _models.given = ref((split or models)[0])
        _follow(_models.given())
    if split and (states := _states()):
        if (kind := states[0]["distributed_type"].value) not in _PLAIN_KINDS:
            refuse(f"accelerate's {kind} mode")
        if getattr(states[-1].get("parallelism_config"), "total_size", 1) > 1:
            refuse("a parallelism_config")
    return followed()


@contextmanager
def using(objects: Iterable[Any]) -> Iterator[None]:
    """Within the block, the split models among these count as given too."""
    before = _models.in_use
    _models.in_use = [*before, *filter(group_of_model, objects)]
    try:
        yield
    finally:
        _models.in_use = before


def is_in_use() -> bool:
    return bool(_models.in_use)


def refuse(what: str) -> None:
    raise ShardingError(
        f"{what} can't train a split model, so turn it off. For data parallelism, split the model over a subgroup, "
        "and to save more memory, call fully_shard on it over the data axis"
    )


def set_up(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Goes round code that makes accelerate's state, or checks it against the real ranks."""
    _follow(None)
    try:
        original(*args, **kwargs)
    finally:
        _follow_what_lives(next(iter(_models.in_use), None))


def has_split_model() -> bool:
    return _models.split_last() is not None or bool(group_of_model(_models.given()))


def _first_choice() -> nn.Module | None:
    given = _models.given()
    return _models.split_last() if given is None else given


def _follow_what_lives(known_to_live: nn.Module | None) -> None:
    if _states() and has_split_model() and _first_choice() is not known_to_live:
        gc.collect()  # models have cycles, and all ranks must find the same ones alive
    _follow(_first_choice())


def _follow(model: nn.Module | None) -> None:
    states, group = _states(), group_of_model(model)
    for each in states:
        each.update(each.pop(_OWN_VALUES, {}))
    if not (model is not None and group and states and dist.is_initialized() and group.connection.is_usable()):
        return
    if states[0]["distributed_type"].value in _PLAIN_KINDS:
        _models.group, values = ref(group), _as_one_process(model, group, states[0])
        for each in states:
            each.update(values, **{_OWN_VALUES: {name: each[name] for name in values}})
        if values["device"].type == "cuda":
            torch.cuda.set_device(values["device"])


def _as_one_process(model: nn.Module, group: Group, state: dict[str, Any]) -> dict[str, Any]:
    replicas = replicas_of(group)
    gpu = next((each.device for each in model.parameters() if each.is_cuda), None)
    device = torch.device("cpu") if state["_cpu"] else gpu or group.default_device
    kind, backend = ("MULTI_GPU", "nccl") if device.type == "cuda" else ("MULTI_CPU", "gloo")
    return {
        "num_processes": replicas.count,
        "process_index": replicas.index,
        "local_process_index": int(os.environ.get("LOCAL_RANK", dist.get_rank())),
        "distributed_type": type(state["distributed_type"])(kind if replicas.count > 1 else "NO"),
        "backend": backend if replicas.count > 1 else None,
        "device": device,
    }


def on_first_rank_only(original: Callable[..., bool], owner: Any) -> bool:
    """For what says whether this is the main process, since all ranks of the first replica have the index 0."""
    replicas = followed()
    return original(owner) and (replicas is None or replicas.group.rank == 0)


def has_several_ranks(original: Callable[..., bool], state: Any) -> bool:
    """Without that, accelerate runs on every rank what is meant for the main process."""
    return dist.get_world_size() > 1 if followed() else original(state)


def wait_for_everyone(original: Callable[..., None], state: Any) -> None:
    if not (replicas := followed()):
        original(state)
    elif not is_writing.get():  # the others are serving this rank
        replicas.meet("wait_for_everyone")


def main_process_first(original: Callable[..., Any], args: Any, local: bool = True, desc: str = "work") -> Any:
    """Of `TrainingArguments`, which with one replica would see nobody to wait for."""
    if not followed():
        return original(args, local, desc)
    return state().local_main_process_first() if local else state().main_process_first()
