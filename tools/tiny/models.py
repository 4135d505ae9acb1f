"""Builds any transformers model type tiny, with random weights of which none is trivial."""

import copy
import math
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from tools.tiny.configs import EXPERTS, tiny_config
from tools.tiny.inputs import example_inputs

__all__ = ["KINDS", "causal_types", "example_inputs", "planned_types", "tiny_model", "types_of"]

MOST_PARAMETERS = 5_000_000


class Kind(NamedTuple):
    auto_class: Any
    generates: bool


KINDS = {
    "causal": Kind(AutoModelForCausalLM, generates=True),
    "masked-lm": Kind(transformers.AutoModelForMaskedLM, generates=False),
    "seq2seq": Kind(transformers.AutoModelForSeq2SeqLM, generates=True),
    "image-classification": Kind(transformers.AutoModelForImageClassification, generates=False),
    "speech-seq2seq": Kind(transformers.AutoModelForSpeechSeq2Seq, generates=True),
    "ctc": Kind(transformers.AutoModelForCTC, generates=False),
    "image-text-to-text": Kind(transformers.AutoModelForImageTextToText, generates=True),
}


def types_of(auto_class: Any) -> list[str]:
    return sorted(auto_class._model_mapping._model_mapping)  # the names alone, without importing each model


def causal_types() -> list[str]:
    return types_of(AutoModelForCausalLM)


def planned_types() -> list[str]:
    """The causal types for which transformers ships a tensor-parallel plan."""
    return [each for each in causal_types() if transformers.CONFIG_MAPPING[each].base_model_tp_plan]


def tiny_model(model_type: str, auto_class: Any = AutoModelForCausalLM, seed: int = 0) -> PreTrainedModel:
    """An fp32 model in eval mode, which depends only on the arguments. The caller's random state stays as it is."""
    config = tiny_config(model_type)
    if auto_class is AutoModelForCausalLM and hasattr(config, "is_decoder"):  # or else BERT would see the future
        config.is_decoder = True
    config.architectures = config.architectures or []  # without a list, from_config can't choose among several heads
    with torch.device("meta"):
        outline = auto_class.from_config(copy.deepcopy(config))
    sizes = {name: tensor.numel() for name, tensor in [*outline.named_parameters(), *outline.named_buffers()]}
    if (total := sum(sizes.values())) > MOST_PARAMETERS:
        raise ValueError(f"{model_type} still has {total:,} parameters, most of all in {max(sizes, key=sizes.get)}")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = auto_class.from_config(config, dtype=torch.float32)
        _randomize(model)
    return model.eval()


@torch.no_grad()
def _randomize(model: PreTrainedModel) -> None:
    """Each layer gets an output about as large as its input, so that none drowns out another or magnifies rounding."""
    stored = model.state_dict().keys() - set(model._keys_to_ignore_on_save or ())
    biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("_bias")]
    for name, tensor in [*model.named_parameters(), *biases]:
        if name not in stored or not tensor.is_floating_point():
            continue
        module = model.get_submodule(name.rpartition(".")[0])
        if isinstance(module, nn.BatchNorm2d):  # some models start these near 0, and nothing would get through
            tensor.normal_(mean=name.endswith(".weight"), std=0.2)
        elif tensor.squeeze().ndim > 1 or (tensor.ndim > 1 and name.endswith(".weight")):
            tensor.normal_(std=_spread(module, tensor))
        else:  # around its initial value, which may be all that is valid: a decay rate, say
            tensor.add_(torch.randn_like(tensor), alpha=0.2)
    for name, table in model.named_buffers():
        if name.endswith(".tid2eid"):  # DeepSeek-V4's fixed choice of experts for each token
            table.copy_(torch.rand(len(table), EXPERTS).topk(table.shape[1]).indices)


def _spread(module: nn.Module, weight: Tensor) -> float:
    if isinstance(module, nn.Embedding):
        return 0.25  # a compromise, as some models scale the embedding up, and some use it as their head
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):  # without residuals, it must make up for the ReLU
        return math.sqrt(2 / weight[0].numel())
    return weight.shape[-1] ** -0.5
