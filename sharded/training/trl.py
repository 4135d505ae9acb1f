"""What TRL's trainers need beyond `trainer.py`."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from sharded.comm import Group
from sharded.models.files.patch_points import PatchPoint, replaced
from sharded.models.files.pretrained import from_pretrained
from sharded.nn.weights import group_of_model
from sharded.training import world

LOAD_MODEL = PatchPoint()

_SIZING = "_generation_sizing"


def start(original: Callable[..., None], trainer: Any, /, model: Any, *args: Any, **kwargs: Any) -> None:
    """The reference model that TRL loads is split as the policy is, since a whole one might not fit."""
    if not (group := group_of_model(model)):
        return original(trainer, model, *args, **kwargs)
    with LOAD_MODEL.through(partial(_load_split, group)):
        original(trainer, model, *args, **kwargs)
    _let_rollouts_replay(getattr(trainer, "generation_config", None), model)


def _let_rollouts_replay(settings: Any, model: Any) -> None:
    """TRL sets `disable_compile`, which stops replays too. With the default cache, nothing would compile anyway."""
    if settings and not (settings.cache_implementation or model.generation_config.cache_implementation):
        settings.disable_compile = False


def _load_split(group: Group, original: Callable[..., Any], name: str, architecture: Any = None, **kwargs: Any) -> Any:
    def load(name: str, device_map: Any, **options: Any) -> Any:
        where = {"process_group": group.process_group, "device": world.state().device}
        return from_pretrained(name, auto_class=architecture, **where, **options)

    return original(name, SimpleNamespace(from_pretrained=load), **kwargs | {"device_map": None})


def precompute(original: Callable[..., Any], trainer: Any, /, dataset: Any, *args: Any, **kwargs: Any) -> Any:
    """The main process writes a file that all then read. For a dataset in memory, each would name another."""
    replicas = world.followed()
    if not replicas or not hasattr(dataset, "_get_cache_file_path"):
        return original(trainer, dataset, *args, **kwargs)
    own_path = dataset._get_cache_file_path

    def first_ranks_path(fingerprint: str) -> str:
        return replicas.meet("DPOTrainer", own_path(fingerprint))[0]

    with replicas.together("DPOTrainer"), replaced(dataset, "_get_cache_file_path", first_ranks_path):
        return original(trainer, dataset, *args, **kwargs)


def note_generation_sizes(args: Any) -> None:
    """GRPO's arguments are about to work out one of two sizes from the other, and the number of processes."""
    if hasattr(args, "steps_per_generation"):
        vars(args)[_SIZING] = bool(getattr(args, "generation_batch_size", None)), args.world_size


def fit_generation_sizes(args: Any) -> None:
    """That number changes if the arguments were made before the model was split."""
    is_batch_given, processes = getattr(args, _SIZING, (False, 0))
    if not processes or processes == args.world_size:
        return
    rows = args.per_device_train_batch_size * args.world_size
    batch = args.generation_batch_size if is_batch_given else rows * args.steps_per_generation
    if batch % rows or batch % args.num_generations:
        raise ValueError(
            f"a generation batch of {batch} must be a multiple of num_generations ({args.num_generations}) and of a "
            f"step's {rows} rows; the ranks of one split model count as one device"
        )
    args.generation_batch_size, args.steps_per_generation = batch, batch // rows
    vars(args)[_SIZING] = is_batch_given, args.world_size
