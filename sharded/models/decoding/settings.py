"""Makes the ranks agree on the settings that shape a decoding loop."""

from typing import Any

import torch
from torch import Tensor

from sharded.comm.agreement.verdict import first_unequal
from sharded.errors import DifferentInputs
from sharded.models.decoding.joint import JointGeneration

# They decide which calls a loop makes, or how it ranks beams. What only feeds a processor or a criterion may differ.
_MUST_BE_EQUAL = (
    *("do_sample", "num_beams", "num_return_sequences", "length_penalty", "early_stopping", "use_cache"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit", "assistant_ensemble_weight"),
    *("guidance_scale", "cache_implementation", "prefill_chunk_size", "output_attentions", "output_hidden_states"),
)


def agree_on_settings(generation: JointGeneration, config: Any) -> None:
    """Changes `config`, which is this call's own copy, so that all ranks stop where the first of them would."""
    group = generation.group
    equal = {name: _as_python(getattr(config, name, None)) or None for name in _MUST_BE_EQUAL}
    equal["decoding method"] = config.get_generation_mode(generation.assistant).value
    own = {
        "equal": equal,
        "max_length": _as_python(config.max_length),
        "eos": _as_list(config._eos_token_tensor),
        "pad": _as_list(config._pad_token_tensor),
        "wants_scores": bool(config.output_scores),
    }
    reports = group.all_gather_json(own, "the settings of generate")
    first = reports[0]
    if found := first_unequal([each["equal"] for each in reports], group.global_ranks):
        raise DifferentInputs(
            f"generate: {found.name} must be the same on all ranks, but rank {group.global_ranks[0]} has "
            f"{found.first}, and rank {found.rank} has {found.other}"
        )
    config.max_length = min(each["max_length"] for each in reports)
    device = generation.model.device
    if any(each["eos"] != first["eos"] for each in reports):
        config.eos_token_id = sorted({token for each in reports for token in each["eos"]})
        config._eos_token_tensor = torch.tensor(config.eos_token_id, device=device)
    if any(each["pad"] != first["pad"] for each in reports):
        config.pad_token_id = next(each["pad"][0] for each in reports if each["pad"])
        config._pad_token_tensor = torch.tensor(config.pad_token_id, device=device)
    is_one_choice = equal["decoding method"] in ("greedy_search", "sample")
    generation.shares_scores = not is_one_choice or any(each["wants_scores"] for each in reports)


def _as_python(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value  # a number of numpy's or torch's


def _as_list(tokens: Tensor | None) -> list[int]:
    return [] if tokens is None else tokens.flatten().tolist()
