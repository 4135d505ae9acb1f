"""What loading and saving need of diffusers."""

from typing import Any

from sharded.features import Feature
from sharded.integrations.applying import Integration
from sharded.integrations.rows import Patch, Read
from sharded.models.files import diffusers_loading, one_writer, saving

_MODELS = "diffusers.models.modeling_utils"
_PIPELINES = "diffusers.pipelines.pipeline_utils"


def _has_split_parts(args: tuple, kwargs: dict[str, Any]) -> bool:
    return bool(saving.split_parts_of(args[0]))


INTEGRATIONS = [
    Integration(
        Feature.LOADING_DIFFUSERS,
        [
            Patch(
                "diffusers.models.model_loading_utils:load_state_dict",
                "Only here can the loader be given lazy tensors for the files that it has found.",
                diffusers_loading.READ_FILE,
                imported_by_name=True,
            ),
            Read(f"{_MODELS}:HF_ENABLE_PARALLEL_LOADING", "No argument keeps the loader in the calling thread."),
        ],
    ),
    Integration(
        Feature.SAVING_DIFFUSERS,
        [
            Patch(
                f"{_MODELS}:ModelMixin.save_pretrained",
                "A model that holds split weights may never have been given to us, and no hook runs before it writes.",
                saving.refuse_shards,
            ),
            Patch(
                "safetensors.torch:save_file",
                "Diffusers' writer can't be chosen, and this one needs all tensors of a file whole.",
                one_writer.WRITE_FILE,
            ),
        ],
        module=_MODELS,
    ),
    Integration(
        Feature.SAVING_PIPELINES,
        [
            Patch(
                f"{_PIPELINES}:DiffusionPipeline.save_pretrained",
                "All ranks would write the parts that are not split to the same files at once, and it has no hook.",
                saving.save_pipeline,
            )
        ],
        module=_PIPELINES,
        refuses=_has_split_parts,
    ),
]
