"""The features that rest on a patch or a private name of another package, and so may be refused on a release of it.

`integrations/table/` says what each one needs. This module lets the layers below that ask.
"""

from collections.abc import Callable
from enum import Enum

from sharded.errors import ShardingError


class Feature(Enum):
    """A value is the feature's name in messages."""

    SPLITTING = "parallelize"
    GRADIENTS = "the backward pass"
    ASSIGNING = "the check of what is assigned to .data"
    FOREACH = "foreach as the default of optimizers"
    FLEX_ATTENTION = "flex_attention"
    OPTIMIZER_STATE = "loading an optimizer's state"
    FULL_OPTIMIZER_STATE = "loading an optimizer's full state dict"
    MUON = "Muon"
    DDP = "DistributedDataParallel"
    ZERO = "ZeroRedundancyOptimizer"
    FSDP = "fully_shard"
    FULL_STATE_DICT = "full_state_dict=True"
    TORCH_SAVE = "keeping the older file if torch.save is refused"
    CHECKPOINTS = "saving with torch.distributed.checkpoint"
    TRACING = "torch.compile"
    COMPILING = "compiling a model"
    SCHEDULING = "compiling a collective"
    EXPORTING = "torch.export"
    CUDA_GRAPHS = "compiling for GPUs"
    TRANSFORMERS_MODELS = "splitting a transformers model"
    LOADING = "from_pretrained"
    SAVING = "save_pretrained"
    LOADING_DIFFUSERS = "from_pretrained of a diffusers model"
    SAVING_DIFFUSERS = "save_pretrained of a diffusers model"
    SAVING_PIPELINES = "save_pretrained of a pipeline"
    UPLOADING = "push_to_hub=True"
    GENERATING = "generate"
    REPLAYING = "replaying the decode step"
    CAPTURING = "capturing the decode step as a CUDA graph"
    COMPILED_DECODING = "compiling the decode step"
    BATCHING = "generate_batch"
    LOADING_ADAPTERS = "transformers' load_adapter"
    ADAPTERS = "adding, loading or merging an adapter"
    MIXED_ADAPTERS = "adapter_names"
    HOTSWAPPING = "hotswap_adapter"
    QUANTIZING = "quantize_"
    ACCELERATOR = "Accelerator"
    TRAINING_ARGUMENTS = "TrainingArguments"
    TRAINER = "Trainer"
    DPO = "DPOTrainer"
    GRPO = "GRPOTrainer"


# `install.py` fills these.
REFUSALS: dict[Feature, Callable[[], str]] = {}
ON_FIRST_GROUP: list[Callable[[], object]] = []


def prepare(feature: Feature) -> str:
    """Imports and patches what the feature needs. Returns why it is refused, or ""."""
    return REFUSALS[feature]()


def require(feature: Feature) -> None:
    if refusal := prepare(feature):
        raise ShardingError(refusal)


def note_group() -> None:
    """Nothing can be split before there is a group, so most changes to torch wait for the first."""
    for change in ON_FIRST_GROUP:
        change()
