"""Lets `accelerate.Accelerator` prepare, save and load split models."""

import dataclasses
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sharded.models.files.one_writer import is_writing, write_on_first_rank
from sharded.models.files.staging import staged
from sharded.nn.weights import Weights, group_of_model, in_order_of_names
from sharded.ops.saving_shards import split_tensors_in
from sharded.training import exchanges, fsdp, world
from sharded.training.checkpoints import Checkpoint, may_map, share_gpu_generator


def prepare(original: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The models count first, since a loader's share depends on them."""
    _give(accelerator, [each for each in args if isinstance(each, nn.Module)])
    return original(accelerator, *args, **kwargs)


def prepare_model(
    original: Callable[..., Any],
    accelerator: Any,
    /,
    model: nn.Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Any:
    _give(accelerator, [model] if group_of_model(model) or not evaluation_mode else [])
    if (replicas := world.followed()) and not evaluation_mode:
        # As DistributedDataParallel would, for a new head that each rank has drawn.
        tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        Weights(replicas.group.process_group).take_first_ranks(in_order_of_names(tensors))
        if replicas.count > 1 and group_of_model(model) and fsdp.put_to_rest(model):
            fsdp.refuse_unless_averaged(model, replicas.group)
            evaluation_mode = True  # which only leaves out DistributedDataParallel
        elif replicas.count > 1 and not any(isinstance(each, DistributedDataParallel) for each in model.modules()):
            vars(model).pop("_is_accelerate_prepared", None)  # an evaluation has set it, and has wrapped nothing
    return original(accelerator, model, device_placement, evaluation_mode)


def _give(accelerator: Any, models: list[nn.Module]) -> None:
    if models:
        world.give([*accelerator._models, *models])
        for loader in accelerator._dataloaders:
            exchanges.check_share(loader, accelerator)


def save(original: Callable[..., None], accelerator: Any, /, obj: Any, *args: Any, **kwargs: Any) -> None:
    if not (replicas := world.followed()) or not split_tensors_in(obj):
        return original(accelerator, obj, *args, **kwargs)
    write_on_first_rank(replicas.group, "save", [], lambda lazy: original(accelerator, lazy, *args, **kwargs), obj)


def save_model(
    original: Callable[..., None], accelerator: Any, /, model: nn.Module, save_directory: Any, *args: Any, **kwargs: Any
) -> None:
    if not (group := group_of_model(model)):
        return original(accelerator, model, save_directory, *args, **kwargs)

    def write(_: None) -> None:
        if _writes(accelerator):
            with staged(Path(save_directory)) as stage:
                original(accelerator, model, str(stage), *args, **kwargs)

    if not is_writing.get():
        world.give([model])
    write_on_first_rank(group, "save_model", [accelerator.unwrap_model(model)], write)


def _writes(accelerator: Any) -> bool:
    is_on_each_host = accelerator.project_configuration.save_on_each_node
    return accelerator.is_local_main_process if is_on_each_host else accelerator.is_main_process


def save_state(original: Callable[..., Any], accelerator: Any, /, output_dir: Any = None, *args: Any, **kw: Any) -> Any:
    """Accelerate's own numbering would remove the older checkpoints before the new one is written."""
    if not any(map(group_of_model, accelerator._models)) or not (replicas := world.give(accelerator._models)):
        return original(accelerator, output_dir, *args, **kw)
    settings, has_written = accelerator.project_configuration, []
    is_numbered = settings.automatic_checkpoint_naming
    folder = (
        Path(settings.project_dir, "checkpoints", f"checkpoint_{settings.iteration}") if is_numbered else output_dir
    )
    owners = [*accelerator._models, *accelerator._optimizers, *accelerator._custom_objects]

    def write(_: None = None) -> None:
        has_written.append(original(accelerator, str(checkpoint.stage), *args, **kw))

    with replicas.together("save_state"):
        if any(replicas.meet("save_state", is_numbered and folder.exists())):
            raise ValueError(f"save_state: {folder} exists already; set the project_configuration's iteration past it")
        accelerator.project_configuration = dataclasses.replace(settings, automatic_checkpoint_naming=False)
        try:
            with Checkpoint(Path(folder), replicas, _writes(accelerator)) as checkpoint:
                write_on_first_rank(replicas.group, "save_state", owners, write)
                if replicas.group.rank == 0 and not has_written:  # under fully_shard; this writes its random state
                    write()
                checkpoint.wait_for_files()
        finally:
            accelerator.project_configuration = settings
        settings.iteration += 1
        if is_numbered and settings.total_limit is not None and _writes(accelerator):
            _keep_newest(folder, settings.total_limit)
    return Path(folder)


def _keep_newest(latest: Path, count: int) -> None:
    older = [each for each in latest.parent.iterdir() if re.fullmatch(r"checkpoint_\d+", each.name) and each != latest]
    older.sort(key=lambda each: int(each.name.partition("_")[2]), reverse=True)
    for folder in older[max(count - 1, 0) :]:
        shutil.rmtree(folder)


def load_state(
    original: Callable[..., Any], accelerator: Any, /, input_dir: Any = None, load_kwargs: Any = None, **kwargs: Any
) -> Any:
    """The files hold whole tensors, so they are mapped, and a rank reads only its slices."""
    if not any(map(group_of_model, accelerator._models)) or not (replicas := world.give(accelerator._models)):
        return original(accelerator, input_dir, load_kwargs, **kwargs)
    if input_dir is None and accelerator.project_configuration.automatic_checkpoint_naming:
        # Accelerate would take the remains of a killed save for a checkpoint.
        folders = Path(accelerator.project_dir, "checkpoints").glob("checkpoint_*")
        input_dir = max(folders, key=lambda each: int(each.name.partition("_")[2]), default=None)
    load_kwargs = {"mmap": may_map(accelerator._optimizers), **(load_kwargs or {})}
    with replicas.together("load_state"):
        original(accelerator, input_dir, load_kwargs, **kwargs | {"map_location": "cpu"})
        share_gpu_generator(replicas)


def load_weights(original: Callable[..., Any], /, model: nn.Module, filename: Any, **options: Any) -> Any:
    """A file has one name of a tied weight. Safetensors finds the others by their addresses, which shards lack."""
    if not group_of_model(model):
        return original(model, filename, **options)
    from safetensors.torch import load_file

    stored, own = load_file(filename), model.state_dict(keep_vars=True)
    values = {id(own[name]): value for name, value in stored.items() if name in own}
    tied = {name: values[id(each)] for name, each in own.items() if id(each) in values}
    return model.load_state_dict(tied | stored, strict=options.get("strict", True))
