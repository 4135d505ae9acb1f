"""Lets `transformers.Trainer` and its subclasses train split models. `world.py` has what they share with accelerate."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.serialization import config as serialization

from sharded.models.files.one_writer import is_writing, write_on_first_rank
from sharded.models.files.patch_points import replaced
from sharded.models.files.pretrained import load_converted
from sharded.models.quantised.formats import packed_weights
from sharded.models.trust import is_transformers_model
from sharded.nn.weights import group_of_model
from sharded.training import fsdp, trl, world
from sharded.training.checkpoints import Checkpoint, may_map, share_gpu_generator

_REFUSED = ("deepspeed", "fsdp", "use_liger_kernel", "use_vllm")
_WRITERS = ("save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
_DECISIONS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")
# All ranks pass these. A program may log on one rank alone.
_JOINT_EVENTS = {
    *("on_train_begin", "on_epoch_begin", "on_step_begin", "on_substep_end", "on_step_end", "on_epoch_end"),
    *("on_evaluate", "on_save"),
}


def set_up_arguments(original: Callable[..., None], args: Any) -> None:
    logger = logging.getLogger(original.__module__)
    logger.addFilter(_is_not_advice_to_use_ddp)
    try:
        world.set_up(original, args)
    finally:
        logger.removeFilter(_is_not_advice_to_use_ddp)
    if world.is_in_use():  # a trainer is making its default arguments
        _adopt([], args)
    trl.note_generation_sizes(args)


def _is_not_advice_to_use_ddp(record: logging.LogRecord) -> bool:
    """Each rank would give it, where a split model is what the process group is for."""
    return not (world.has_split_model() and "process group is initialized, but" in record.getMessage())


def start(
    original: Callable[..., None], trainer: Any, /, model: Any = None, args: Any = None, *more: Any, **options: Any
) -> None:
    _adopt([model, *vars(trainer).values()], args)
    with world.using([model, *vars(trainer).values()]):
        original(trainer, model, args, *more, **options)
    _adopt(list(vars(trainer).values()), trainer.args)


def make_model(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    _adopt([model := original(trainer, *args, **kwargs)], trainer.args)
    return model


def _adopt(objects: list[Any], args: Any) -> None:
    for name in _REFUSED if any(map(group_of_model, objects)) else ():
        if getattr(args, name, None):
            world.refuse(f"the argument {name}")
    is_followed = world.give(objects)
    if args is not None and is_followed:
        state = args.distributed_state = world.state()  # a copy of the arguments has a copy of the state
        vars(args).update(_setup_devices=state.device, _n_gpu=min(args.n_gpu, 1))
    trl.fit_generation_sizes(args)


def run(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Goes round training, evaluating and predicting. A trainer may also hold a teacher or a reference model."""
    _adopt([trainer.model, *vars(trainer).values()], trainer.args)
    if original.__name__ == "train":
        _check_trainable(trainer.model)
    if not (replicas := world.followed()):
        return original(trainer, *args, **kwargs)
    fsdp.put_to_rest(trainer.model)  # or the optimizer would get the gathered parameters
    with world.using(vars(trainer).values()), replicas.together(original.__name__):
        return original(trainer, *args, **kwargs)


def _check_trainable(model: Any) -> None:
    """As transformers does for its own quantised models."""
    if packed_weights(model) and not any(each.requires_grad for each in model.parameters()):
        raise ValueError(
            "this model's weights are quantised, and so frozen; add an adapter with PEFT, or load the model in floats"
        )


def call_event(original: Callable[..., Any], handler: Any, event: str, /, *args: Any, **kwargs: Any) -> Any:
    """A callback may decide by the clock, or only on the main process. What one rank asks for, all do."""
    control = original(handler, event, *args, **kwargs)
    if event in _JOINT_EVENTS and world.is_in_use() and (replicas := world.followed()):
        for asked in replicas.meet(event, [name for name in _DECISIONS if getattr(control, name)]):
            vars(control).update(dict.fromkeys(asked, True))
    return control


def save_model(original: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    if not (group := group_of_model(trainer.model)):
        return original(trainer, *args, **kwargs)
    if not is_writing.get():
        _adopt([trainer.model], trainer.args)
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    write_on_first_rank(group, "save_model", [model], lambda _: original(trainer, *args, **kwargs))


def save_optimizer(original: Callable[..., None], trainer: Any, folder: str) -> None:
    if not (group := group_of_model(trainer.model)):
        return original(trainer, folder)
    write_on_first_rank(group, "saving the optimizer", [trainer.optimizer], lambda _: original(trainer, folder))


def save_random_state(original: Callable[..., None], trainer: Any, folder: str) -> None:
    """Each replica has one file."""
    if not (replicas := world.followed()) or replicas.group.rank == 0:
        original(trainer, folder)


def load_random_state(original: Callable[..., None], trainer: Any, folder: Any) -> None:
    original(trainer, folder)
    if replicas := world.followed():
        share_gpu_generator(replicas)


def save_before_preemption(original: Callable[..., None], manager: Any) -> None:
    """Each rank hears of it at another moment. So this asks for an ordinary checkpoint, which the ranks agree on."""
    if not world.followed():
        return original(manager)
    manager.is_checkpoint_requested, manager.trainer.control.should_save = False, True


def save_checkpoint(original: Callable[..., None], trainer: Any, model: Any, trial: Any, *args: Any, **kw: Any) -> None:
    """Trainer writes in place, and its state last. After that it removes the older checkpoints."""
    if not (replicas := world.followed()):
        return original(trainer, model, trial, *args, **kw)
    state = trainer.state
    folder = Path(trainer._get_output_dir(trial), f"checkpoint-{state.global_step}")

    def write(method: Callable[..., None], _: str, *args: Any, **kwargs: Any) -> None:
        method(str(checkpoint.stage), *args, **kwargs)
        checkpoint.wait_for_files()

    def write_state(method: Callable[[str], None], path: str) -> None:
        method(str(checkpoint.stage / Path(path).name))
        checkpoint.put_in_place()

    with ExitStack() as stack:
        stack.enter_context(replicas.together("saving a checkpoint"))
        checkpoint = stack.enter_context(Checkpoint(folder, replicas, trainer.args.should_save))
        for name in _WRITERS:
            stack.enter_context(replaced(trainer, name, partial(write, getattr(trainer, name))))
        stack.enter_context(replaced(state, "save_to_json", partial(write_state, state.save_to_json)))
        if state.best_global_step == state.global_step:  # Trainer would look for a folder that isn't there yet
            state.best_model_checkpoint = str(folder)
        original(trainer, model, trial, *args, **kw)


def load_weights(original: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    """Of a checkpoint, or of the best one. Trainer skips what saving has renamed or taken apart, such as experts."""
    model, report = trainer.model, trainer._issue_warnings_after_load
    if not (group_of_model(model) and is_transformers_model(model)):
        return original(trainer, *args, **kwargs)
    folder = args[0] if args else kwargs.get("resume_from_checkpoint", trainer.state.best_model_checkpoint)

    def load_the_rest(result: Any) -> None:
        if result.unexpected_keys and (found := load_converted(model, str(folder), result.missing_keys)):
            result = type(result)([name for name in result.missing_keys if name not in found], [])
        report(result)

    with replaced(trainer, "_issue_warnings_after_load", load_the_rest):
        original(trainer, *args, **kwargs)


def load_optimizer(original: Callable[..., None], trainer: Any, folder: Any) -> None:
    """The file holds whole tensors, so it is mapped and not moved, and a rank reads only its slices."""
    if not group_of_model(trainer.model):
        return original(trainer, folder)
    mapping = serialization.patch("load.mmap", may_map([trainer.optimizer]))  # type: ignore[attr-defined]
    with mapping, replaced(trainer.args, "_setup_devices", torch.device("cpu")):
        original(trainer, folder)
