"""What adapters and int8 weights need of PEFT, transformers and torchao."""

from typing import Any

from sharded.features import Feature
from sharded.integrations.applying import Integration, split_groups
from sharded.integrations.rows import Patch
from sharded.models.adapters import auto_classes, peft_patches, quantizing

_MODEL = "transformers.modeling_utils:PreTrainedModel"
_TUNER = "peft.tuners.tuners_utils:BaseTuner"
_PEFT_TASKS = (
    *("", "ForCausalLM", "ForSeq2SeqLM", "ForFeatureExtraction"),
    *("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"),
)
_NO_PEFT_HOOK = "Ranks must end up with the same adapter or with none, and PEFT has no hook round its calls."


def _names_adapters(args: tuple, kwargs: dict[str, Any]) -> bool:
    return kwargs.get("adapter_names") is not None and bool(split_groups(args, kwargs))


INTEGRATIONS = [
    Integration(
        Feature.LOADING_ADAPTERS,
        [
            Patch(f"{_MODEL}.load_adapter", _NO_PEFT_HOOK, peft_patches.load_into_shards),
            Patch(
                f"{_MODEL}.from_pretrained",
                "PEFT's auto classes pick the base model's class themselves, and can't be given a loader.",
                auto_classes.LOAD_BASE,
            ),
        ],
        module="transformers.modeling_utils",
    ),
    Integration(
        Feature.ADAPTERS,
        [
            Patch("peft:PeftModel.__init__", _NO_PEFT_HOOK, peft_patches.add_one_adapter),
            Patch("peft:PeftModel.add_adapter", _NO_PEFT_HOOK, peft_patches.add_one_adapter),
            Patch("peft:LoraModel.add_weighted_adapter", _NO_PEFT_HOOK, peft_patches.add_one_adapter),
            Patch(f"{_TUNER}.inject_adapter", _NO_PEFT_HOOK, peft_patches.add_one_adapter),
            Patch("peft:PeftModel.load_adapter", _NO_PEFT_HOOK, peft_patches.load_into_shards),
            Patch("peft:PeftModel.from_pretrained", _NO_PEFT_HOOK, peft_patches.on_all_or_none),
            Patch("peft:PeftMixedModel.from_pretrained", _NO_PEFT_HOOK, peft_patches.on_all_or_none),
            Patch(
                f"{_TUNER}.merge_and_unload",
                "PEFT compares addresses to see whether the head is tied, and a split weight has none.",
                peft_patches.merge_and_unload,
            ),
        ],
        module="peft",
        entries=["peft:inject_adapter_in_model"],
    ),
    Integration(
        Feature.MIXED_ADAPTERS,
        [
            Patch(
                "peft.tuners.lora:LoraLayer._mixed_batch_forward",
                "PEFT runs a batch's adapters in the order of a set, which differs between ranks.",
                peft_patches.adapters_in_order,
                other_owners=peft_patches.layer_classes,
            )
        ],
        module="peft",
        entries=[f"peft:PeftModel{task}.{method}" for task in _PEFT_TASKS for method in ("forward", "generate")],
        refuses=_names_adapters,
    ),
    Integration(
        Feature.HOTSWAPPING,
        [
            Patch(
                "peft.utils.hotswap:hotswap_adapter_from_state_dict",
                "Ranks compare what they have loaded, and a swap runs no hook of load_state_dict.",
                peft_patches.note_swap,
                imported_by_name=True,
            )
        ],
        module="peft.utils.hotswap",
        entries=["peft.utils.hotswap:hotswap_adapter"],
    ),
    Integration(
        Feature.QUANTIZING,
        [
            Patch(
                "torchao.quantization:quantize_",
                "Ranks must agree before any layer changes, and a config's handler sees one layer at a time.",
                quantizing.quantize,
                imported_by_name=True,
            )
        ],
        module="torchao.quantization",
        needs="0.18",
    ),
]
