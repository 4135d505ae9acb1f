"""What loading, saving and generating need of transformers."""

from typing import Any

from sharded.features import Feature
from sharded.integrations.applying import Integration, split_groups
from sharded.integrations.rows import Patch, Read
from sharded.models.decoding import batches, replaying
from sharded.models.decoding import patches as decoding
from sharded.models.files import lazy_loading, one_writer, saving
from sharded.models.quantised.loading import CHOOSE_QUANTIZER
from sharded.models.quantised.saving import DEAL_INTO_FILES

_MODEL = "transformers.modeling_utils:PreTrainedModel"
_MIXIN = "transformers.generation.utils:GenerationMixin"
_BATCHING = "transformers.generation.continuous_batching.continuous_api"
_NO_LOOP_HOOK = "Ranks must choose one token and stop together, and only a caller can add to a decoding loop."


def _has_several_ranks(args: tuple, kwargs: dict[str, Any]) -> bool:
    return any(group.size > 1 for group in split_groups(args, kwargs))


INTEGRATIONS = [
    Integration(
        Feature.TRANSFORMERS_MODELS,
        [
            Read(
                f"transformers:PreTrainedConfig._{kind}_implementation",
                "No function says whose code would see a rank's own heads or experts.",
            )
            for kind in ("attn", "experts")
        ]
        + [
            Read(f"{_MODEL}._init_weights", "A split model overrides it, since it goes by the classes of layers."),
        ],
    ),
    Integration(
        Feature.LOADING,
        [
            Patch(
                f"{_MODEL}._load_pretrained_model",
                "Only here can the loader be given lazy tensors for the files that it has found.",
                lazy_loading.LOAD_WEIGHTS,
            ),
            Patch(
                "transformers.modeling_utils:get_hf_quantizer",
                "Its quantisers replace layers, and no argument turns them off for a quantised checkpoint.",
                CHOOSE_QUANTIZER,
            ),
        ],
    ),
    Integration(
        Feature.SAVING,
        [
            Patch(
                "transformers.modeling_utils:safe_save_file",
                "The writer can't be chosen, and this one needs all tensors of a file whole.",
                one_writer.WRITE_FILE,
            ),
            Patch(
                "transformers.modeling_utils:split_torch_state_dict_into_shards",
                "Only here have weights their stored names, while a packed one can still become several tensors.",
                DEAL_INTO_FILES,
            ),
            Patch(
                f"{_MODEL}.should_save_on_this_rank",
                "Transformers writes only on the world's rank 0, which need not be in the model's group.",
                one_writer.SHOULD_SAVE,
                since="5.15",
            ),
            Patch(
                f"{_MODEL}.save_pretrained",
                "A model that holds split weights may never have been given to us, and no hook runs before it writes.",
                saving.refuse_shards,
            ),
        ],
        module="transformers.modeling_utils",
    ),
    Integration(
        Feature.UPLOADING,
        [
            Patch(
                f"{_MODEL}._upload_modified_files",
                "The upload must wait until the files are in place, so that its failure doesn't cost them.",
                saving.UPLOAD,
            )
        ],
    ),
    Integration(
        Feature.GENERATING,
        [
            Patch(
                f"{_MIXIN}.generate", "A plain model may hold a split one, or be assisted by one.", decoding.generate
            ),
            Patch(f"{_MIXIN}._get_logits_processor", _NO_LOOP_HOOK, decoding.get_processors),
            Patch(f"{_MIXIN}._get_stopping_criteria", _NO_LOOP_HOOK, decoding.get_criteria),
            Patch(
                f"{_MIXIN}._prepare_generated_length",
                "Ranks compare their settings, and no hook sees those once they are complete.",
                decoding.prepare_length,
            ),
            Patch(
                f"{_MIXIN}._get_static_cache_init_shape",
                "Transformers would size a static cache for all heads.",
                decoding.static_cache_shape,
                since="5.13",
            ),
        ],
        module="transformers.generation.utils",
    ),
    Integration(
        Feature.REPLAYING,
        [
            Patch(
                f"{_MIXIN}._sample",
                "The only hook for the step is for a compiler, and a static cache.",
                replaying.sample,
            ),
            Read("torch._C:_construct_storage_from_data_pointer", "A recording must not keep old weights alive."),
            Read("torch._C:_storage_Use_Count", "A cache's buffer is reused only if nobody has a view of it."),
        ],
        module="transformers.generation.utils",
    ),
    Integration(
        Feature.COMPILED_DECODING,
        [
            Read(f"{_MODEL}.get_compiled_call", "A split model overrides it, since no hook encloses a compiled step."),
            Read("transformers:CompileConfig._compile_all_devices", "Nothing else has the step compiled on a CPU."),
        ],
    ),
    Integration(
        Feature.BATCHING,
        [
            Patch(f"{_MIXIN}.generate_batch", "Ranks compare their prompts first.", batches.generate_batch),
            Patch(
                f"{_MIXIN}.init_continuous_batching",
                "Transformers lets one rank drive the others only for a model that it has split itself.",
                batches.make_manager,
            ),
            Read(f"{_BATCHING}:DistributedHelper", "It is that driver."),
            Patch(
                "torch.distributed.distributed_c10d:_process_group_name",
                "The driver makes a group, and can't be told its name.",
                batches.GROUP_NAME,
            ),
            Patch(f"{_BATCHING}:ContinuousBatchingManager._get_batch_processor", _NO_LOOP_HOOK, batches.get_processor),
            Patch(f"{_BATCHING}:ModelRunner._sample", _NO_LOOP_HOOK, batches.sample),
            Patch(f"{_BATCHING}:ModelRunner.compute_batch", "An error must reach all ranks.", batches.compute_batch),
        ],
        module="transformers.generation.utils",
        waits_for_group=True,
        needs="5.27",
        refuses=_has_several_ranks,
    ),
]
