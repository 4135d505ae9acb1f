"""Models for the tests."""

import copy
from contextlib import contextmanager
from functools import cache, partial
from unittest import mock

import torch
import transformers

from sharded import parallelize
from sharded.integrations.rows import is_older
from sharded.models.files import weight_files
from sharded.nn.whole_tensors import WholeTensors
from tests.ranks import device
from tools.tiny.models import tiny_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The oldest release lacks some models and options, and has faults of its own, which a test can't compare with.
IS_TRANSFORMERS_5_0 = is_older("transformers", "5.1")
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def tiny(model_type="llama", auto_class=transformers.AutoModelForCausalLM, attention="sdpa", **overrides):
    """Two layers with 6 heads in 3 KV groups, sizes that divide badly, and no trivial weight."""
    sizes = {"vocab_size": 101, "hidden_size": 24, "intermediate_size": 37, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 8}
    if model_type in ("gpt2", "bert"):
        heads = {"num_attention_heads": 3, "max_position_embeddings": 64}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **sizes | heads | tokens | overrides)
    model = auto_class.from_config(config, attn_implementation=attention).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=1 if parameter.ndim == 1 else 0.3)
    return model


def with_twin(reference, **options):
    """A parallelized copy, and the original."""
    return parallelize(copy.deepcopy(reference), **options), reference


def twins(model_type, *args):
    """As `with_twin`, for any model type."""
    with torch.device("cpu"):
        model = tiny_model(model_type, *args)
    return with_twin(model.to(device()))


def padded_batch(batch, tokens):
    ids, mask = torch.randint(2, 101, (batch, tokens)), torch.ones(batch, tokens, dtype=torch.long)
    mask[1:, :4] = 0
    return {"input_ids": ids, "attention_mask": mask}


# 9 heads in 3 groups lie 5/4 on 2 ranks, across a group. 2 heads leave ranks without any.
NINE_HEADS = {"num_attention_heads": 9, "hidden_size": 18}
FAMILIES = {
    "llama": lambda **options: tiny(attention_bias=True, mlp_bias=True, tie_word_embeddings=True, **options),
    "llama, 9 heads": partial(tiny, **NINE_HEADS),
    "llama, 1 KV head": partial(tiny, num_key_value_heads=1),
    "llama, 2 heads": partial(tiny, num_attention_heads=2, num_key_value_heads=1, intermediate_size=3),
    "mistral": partial(tiny, "mistral", sliding_window=5),
    "qwen2": partial(tiny, "qwen2", num_key_value_heads=6),
    "qwen3": partial(tiny, "qwen3", attention_bias=True, **NINE_HEADS),
    # Its capped scores need eager attention.
    "gemma2": lambda attention=None: tiny(
        "gemma2", attention="eager", attn_logit_softcapping=3.0, sliding_window=5, attention_bias=True, **NINE_HEADS
    ),
    "phi3": partial(tiny, "phi3", **NINE_HEADS),
    "gpt2": partial(tiny, "gpt2", n_inner=37),
    "bert": partial(tiny, "bert", transformers.AutoModelForMaskedLM),
}


@cache
def smollm_prompts():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    text = (
        "The history of parallel computing begins with machines that " + "shared one memory among several units, " * 90
    )
    ids = tokenizer(text, return_tensors="pt").input_ids
    return [ids[:, :length] for length in (1, 7, 513)]


def logits_and_text(model, ids):
    ids = ids.to(model.device)
    with torch.inference_mode():
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False)
        return model(ids).logits.cpu(), tokens.tolist()


def reference_on_device(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).to(device())


def unchecked_weights():
    """For a test that makes a whole weight differ between ranks, in place of a difference in rounding."""
    return mock.patch.object(WholeTensors, "by_name", return_value={})


@contextmanager
def counting(owner, name):
    """Gives a list that gets an item for each call of that method."""
    calls, method = [], getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args, **kwargs: calls.append(None) or method(*args, **kwargs)):
        yield calls


@contextmanager
def counting_reads():
    """Gives a list that gets the bytes of each read from a checkpoint's files."""
    read_box, counts = weight_files._read_box, []

    def counted(*args):
        counts.append((values := read_box(*args)).nbytes)
        return values

    with mock.patch.object(weight_files, "_read_box", counted):
        yield counts
