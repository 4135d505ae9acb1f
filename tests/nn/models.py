"""Models for the tests."""

from functools import cache

import torch
import transformers

from tests.ranks import device

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tiny(model_type="llama", auto_class=transformers.AutoModelForCausalLM, attention="sdpa", **overrides):
    """Two layers with 6 heads in 3 KV groups, sizes that divide badly, and no trivial weight."""
    sizes = {"vocab_size": 101, "hidden_size": 24, "intermediate_size": 37, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 8}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **sizes | heads | tokens | overrides)
    model = auto_class.from_config(config, attn_implementation=attention).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=1 if parameter.ndim == 1 else 0.3)
    return model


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
