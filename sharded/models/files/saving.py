"""`save_pretrained` for a split model. Rank 0 runs the model's own method, and fetches each piece as it writes it."""

import inspect
import math
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from torch import nn

from sharded import features
from sharded.comm import Group
from sharded.errors import ShardingError
from sharded.features import Feature
from sharded.models.files.one_writer import is_writing, write_on_first_rank
from sharded.models.files.patch_points import PatchPoint
from sharded.models.files.staging import staged
from sharded.models.quantised.saving import writing_packed
from sharded.models.trust import is_diffusers_model, is_transformers_model
from sharded.nn.weights import group_of_model
from sharded.ops.saving_shards import split_tensors_in

_REFUSED = {
    "distributed_checkpoint": "use torch.distributed.checkpoint",
    "path_initial_model_for_weight_conversion": "save the adapter as it is, and convert it on a plain model",
}
_REFUSED_FOR_DIFFUSERS = {
    "push_to_hub": "save to a folder, and upload that from one rank",
    "use_flashpack": "save as safetensors",
}
_OP = "save_pretrained"

UPLOAD = PatchPoint()


def save_from_first_rank(group: Group, model: nn.Module, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Every rank calls this."""
    args, kwargs = _by_name(save, args, kwargs)
    if is_writing.get():  # a wrapper's method has called that of the model inside it
        return _save_staged(model, save, args, kwargs)

    def check() -> None:
        if any(map(is_transformers_model, model.modules())):
            features.require(Feature.SAVING)
            if kwargs.get("push_to_hub"):
                features.require(Feature.UPLOADING)
        if is_diffusers_model(model):
            _check_options(kwargs, _REFUSED_FOR_DIFFUSERS)
        _check_options(kwargs, _REFUSED)

    def write(state: Any) -> None:
        _save_staged(model, save, args, kwargs | ({"state_dict": state} if state else {}))

    group.run_on_all(_OP, check)
    _let_first_rank_be_main(group, kwargs)
    return write_on_first_rank(group, _OP, [model], write, kwargs.get("state_dict"))


def _check_options(kwargs: dict[str, Any], refused: dict[str, str]) -> None:
    for option, advice in refused.items():
        if kwargs.get(option):
            raise TypeError(f"save_pretrained doesn't take {option}; {advice}")


def split_parts_of(pipeline: Any) -> dict[nn.Module, Group]:
    return {each: group for each in vars(pipeline).values() if (group := group_of_model(each))}


def save_pipeline(original: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> None:
    """If it has a split model, every rank calls this, and the first one writes all parts."""
    parts = split_parts_of(pipeline)
    if not parts or is_writing.get():
        return original(pipeline, *args, **kwargs)
    group, *others = set(parts.values())
    if others:
        raise ShardingError(f"{_OP}: this pipeline's models are split over different process groups; save each alone")
    save = partial(original, pipeline)
    args, kwargs = _by_name(save, args, kwargs)
    group.run_on_all(_OP, lambda: _check_options(kwargs, _REFUSED_FOR_DIFFUSERS))
    return write_on_first_rank(group, _OP, list(parts), lambda _: _save_staged(pipeline, save, args, kwargs))


def refuse_shards(original: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """For a model of which only parts were split. Its library would fail too, but after it has replaced the config."""
    if not is_writing.get() and group_of_model(model):
        state = inspect.signature(original).bind(model, *args, **kwargs).arguments.get("state_dict")
        if split_tensors_in(model.state_dict() if state is None else state):
            raise ShardingError(
                "save_pretrained: this model has split weights, but only the method of a model that parallelize has "
                "returned can gather them; use torch.distributed.checkpoint, or pass a state_dict of whole tensors"
            )
    return original(model, *args, **kwargs)


def _let_first_rank_be_main(group: Group, kwargs: dict[str, Any]) -> None:
    """The rank that the caller takes for the main one need not be the one that writes."""
    state = kwargs.get("state_dict")
    own = [bool(kwargs.get("is_main_process", True)), None if state is None else len(state)]
    reports = group.all_gather_json(own, _OP)
    main_sizes, writers_size = [size for is_main, size in reports if is_main], reports[0][1]
    if main_sizes and (writers_size == 0 or (writers_size is None and any(main_sizes))):
        raise ValueError(
            f"save_pretrained: rank {group.global_ranks[0]} writes the files, but its state_dict is "
            f"{'empty' if writers_size == 0 else 'missing'}; give it that rank, or pass none to save the model's own"
        )
    if main_sizes and "is_main_process" in kwargs:
        kwargs["is_main_process"] = True


def _by_name(save: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """The same call with keywords alone, if the method's signature allows that."""
    parameters = inspect.signature(save).parameters.values()
    names = [each.name for each in takewhile(lambda each: each.kind is each.POSITIONAL_OR_KEYWORD, parameters)]
    named = dict(zip(names, args, strict=False))
    return ((), named | kwargs) if len(named) == len(args) and not named.keys() & kwargs.keys() else (args, kwargs)


def _save_staged(model: nn.Module, save: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    is_transformers = is_transformers_model(model)
    if "save_directory" not in kwargs and not (args and is_transformers):
        return save(*args, **kwargs)  # a method of the user's, which may take no folder at all
    folder = Path(args[0] if args else kwargs["save_directory"])
    uploads = []

    def put_off(upload: Callable[..., Any], owner: Any, stage: str, repo_id: str, times: Any, **options: Any) -> None:
        uploads.append(partial(upload, owner, str(folder), repo_id, **options))

    with staged(folder) as stage, ExitStack() as stack:
        if not is_transformers and (folder / "README.md").is_file():  # PEFT adds to the card that it finds
            shutil.copyfile(folder / "README.md", stage / "README.md")
        if is_transformers:
            stack.enter_context(writing_packed(model, kwargs.get("state_dict")))
        if is_transformers and kwargs.get("push_to_hub"):
            stack.enter_context(UPLOAD.through(put_off))
            kwargs = {"repo_id": folder.name} | kwargs
        result = save(str(stage), *args[1:], **kwargs) if args else save(**kwargs | {"save_directory": str(stage)})
        written = os.listdir(stage)
        _refuse_older_adapter(stage, folder)
    for upload in uploads:
        upload({name: math.inf for name in os.listdir(folder) if name not in written})  # as if never modified
    return result


def _refuse_older_adapter(stage: Path, folder: Path) -> None:
    """Transformers applies any adapter that it finds beside a model, even to one that has it merged in."""
    for config in stage.rglob("config.json"):
        adapter = config.with_name("adapter_config.json").relative_to(stage)
        if (folder / adapter).exists() and not (stage / adapter).exists():
            raise ValueError(
                f"save_pretrained: {(folder / adapter).parent} holds an adapter, which loading would apply on top of "
                "this model; save the model in another folder, or remove the adapter first"
            )
