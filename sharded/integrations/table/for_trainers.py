"""What training tools need of accelerate, transformers and TRL. They know only their own tensor parallelism."""

from sharded.features import Feature
from sharded.integrations.applying import Integration
from sharded.integrations.rows import Patch, Read
from sharded.models.files import one_writer
from sharded.training import accelerator, exchanges, trainer, trl, world

_STATE = "accelerate.state:PartialState"
_ACCELERATOR = "accelerate.accelerator:Accelerator"
_OPERATIONS = "accelerate.utils.operations"
_ARGUMENTS = "transformers.training_args:TrainingArguments"
_TRAINER = "transformers.trainer:Trainer"
_DPO = "trl.trainer.dpo_trainer"

_SETS_UP = "It counts every rank as a process with data of its own."
_IS_MAIN = "All ranks of the first replica would log and write."
_WAITS = "With one replica, it would wait for nobody."
_TAKES_NO_GROUP = "It takes no group, and would count a replica once for each of its ranks."
_HAS_MODELS = "No hook sees which models a tool is given."
_ONE_WRITER = "Only the main process would take part, and it has only its shards."
_NEEDS_WHOLE = "The writer can't be chosen, and this one needs all tensors of a file whole."
_SKIPS_WEIGHTS = "It would skip the weights that are stored in another form."
_LOADS_WHOLE = "Each rank would load whole tensors onto its device."


def _with_reference_model(feature: Feature, module: str, *more: Read) -> Integration:
    why = "The trainer loads its reference model itself, and whole."
    rows = [
        Patch(f"{module}:{feature.value}.__init__", why, trl.start),
        Patch(f"{module}:create_model_from_path", why, trl.LOAD_MODEL),
    ]
    return Integration(feature, [*rows, *more], module=module)


INTEGRATIONS = [
    Integration(
        Feature.ACCELERATOR,
        [
            Read(f"{_STATE}._shared_state", "No function sets the number of processes."),
            Patch(f"{_ACCELERATOR}.__init__", _SETS_UP, world.set_up),
            Patch(f"{_STATE}.is_main_process", _IS_MAIN, world.on_first_rank_only),
            Patch(f"{_STATE}.is_last_process", _IS_MAIN, world.on_first_rank_only),
            Patch(f"{_STATE}.use_distributed", _IS_MAIN, world.has_several_ranks),
            Patch(f"{_STATE}.wait_for_everyone", _WAITS, world.wait_for_everyone),
            Patch(f"{_ACCELERATOR}.prepare", _HAS_MODELS, accelerator.prepare),
            Patch(f"{_ACCELERATOR}.prepare_model", _HAS_MODELS, accelerator.prepare_model),
            Patch(f"{_ACCELERATOR}.prepare_data_loader", _SETS_UP, exchanges.prepare_loader),
            Patch(
                "accelerate.data_loader:DataLoaderShard.__iter__",
                "Each rank would shuffle and augment by itself.",
                exchanges.batches,
            ),
            *(
                Patch(target, _TAKES_NO_GROUP, replacement, imported_by_name=True)
                for target, replacement in {
                    f"{_OPERATIONS}:gather": exchanges.exchange,
                    f"{_OPERATIONS}:gather_object": exchanges.exchange,
                    f"{_OPERATIONS}:reduce": exchanges.exchange,
                    f"{_OPERATIONS}:broadcast": exchanges.broadcast,
                    f"{_OPERATIONS}:broadcast_object_list": exchanges.broadcast_object_list,
                    "accelerate.utils.random:synchronize_rng_state": exchanges.between_replicas,
                }.items()
            ),
            Patch(
                f"{_ACCELERATOR}.check_trigger", "It would hear only a replica's first rank.", exchanges.check_trigger
            ),
            Patch(f"{_ACCELERATOR}.save", _ONE_WRITER, accelerator.save),
            Patch(f"{_ACCELERATOR}.save_model", _ONE_WRITER, accelerator.save_model),
            Patch(f"{_ACCELERATOR}.save_state", _ONE_WRITER, accelerator.save_state),
            Patch("accelerate.utils.other:safe_save_file", _NEEDS_WHOLE, one_writer.WRITE_FILE),
            Patch(f"{_ACCELERATOR}.load_state", _LOADS_WHOLE, accelerator.load_state),
            Patch("accelerate.checkpointing:load_model", _LOADS_WHOLE, accelerator.load_weights),
        ],
        module="accelerate",
    ),
    Integration(
        Feature.TRAINING_ARGUMENTS,
        [
            Patch(f"{_ARGUMENTS}.__post_init__", _SETS_UP, trainer.set_up_arguments),
            Patch(f"{_ARGUMENTS}.should_save", _IS_MAIN, world.on_first_rank_only),
            Patch(f"{_ARGUMENTS}.should_log", _IS_MAIN, world.on_first_rank_only),
            Patch(f"{_ARGUMENTS}.main_process_first", _WAITS, world.main_process_first),
            Read(f"{_ARGUMENTS}._setup_devices", "It keeps a device that was chosen before there was a model."),
        ],
        module="transformers.training_args",
    ),
    Integration(
        Feature.TRAINER,
        [
            Patch(f"{_TRAINER}.__init__", _HAS_MODELS, trainer.start),
            Patch(f"{_TRAINER}.call_model_init", _HAS_MODELS, trainer.make_model),
            Patch(f"{_TRAINER}.is_world_process_zero", _IS_MAIN, world.on_first_rank_only),
            *(
                Patch(f"{_TRAINER}.{name}", "An error must reach all ranks.", trainer.run)
                for name in ("train", "evaluate", "predict")
            ),
            Patch(
                "transformers.trainer_callback:CallbackHandler.call_event",
                "Ranks must act alike on what the callbacks ask for, and another callback may come after ours.",
                trainer.call_event,
            ),
            *(
                Patch(
                    f"transformers.trainer_pt_utils:{name}",
                    _TAKES_NO_GROUP,
                    exchanges.between_replicas,
                    imported_by_name=True,
                )
                for name in ("distributed_concat", "distributed_broadcast_scalars")
            ),
            Patch(f"{_TRAINER}.save_model", _ONE_WRITER, trainer.save_model),
            Patch("safetensors.torch:save_file", _NEEDS_WHOLE, one_writer.WRITE_FILE),
            Patch(f"{_TRAINER}._save_optimizer_and_scheduler", _ONE_WRITER, trainer.save_optimizer),
            Patch(f"{_TRAINER}._save_rng_state", _IS_MAIN, trainer.save_random_state),
            Patch(f"{_TRAINER}._load_rng_state", "It takes each rank for a process.", trainer.load_random_state),
            Patch(
                "transformers.trainer_jit_checkpoint:CheckpointManager.execute_jit_checkpoint",
                "Each rank would start a save when its own timer says so.",
                trainer.save_before_preemption,
            ),
            Patch(f"{_TRAINER}._save_checkpoint", "It writes over an older checkpoint.", trainer.save_checkpoint),
            Read(f"{_TRAINER}._save_scaler", "It writes a part of a checkpoint."),
            Read(f"{_TRAINER}._get_output_dir", "It knows the folder of a search's trial."),
            Patch(f"{_TRAINER}._load_from_checkpoint", _SKIPS_WEIGHTS, trainer.load_weights),
            Patch(f"{_TRAINER}._load_best_model", _SKIPS_WEIGHTS, trainer.load_weights),
            Read(f"{_TRAINER}._issue_warnings_after_load", "It is told which weights were skipped."),
            Patch(f"{_TRAINER}._load_optimizer_and_scheduler", _LOADS_WHOLE, trainer.load_optimizer),
        ],
        module="transformers.trainer",
    ),
    _with_reference_model(
        Feature.DPO,
        _DPO,
        Patch(f"{_DPO}:DPOTrainer._precompute_ref_logps", "Each rank may name another file.", trl.precompute),
    ),
    _with_reference_model(Feature.GRPO, "trl.trainer.grpo_trainer"),
]
