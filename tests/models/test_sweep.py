"""A seeded part of tools/sweeps/model_sweep.py, and four models with their real weights."""

import random

import pytest
import torch
import transformers

from sharded import from_pretrained
from tests.models.models import IS_TRANSFORMERS_5_0
from tests.oracle import assert_matches, without_fallback
from tests.ranks import device, exhaustive_except, on_ranks, pool_of
from tools.sweeps.model_sweep import sweep
from tools.sweeps.model_verdicts import GATHERS, NO_PLAIN_MODEL, PASSES
from tools.tiny.models import planned_types

# Its 4-bit rounding of the keys uses `searchsorted`, which has no rule.
FALLS_BACK = {"kolibri1_1"}
# Transformers 5.0 lacks these types, or can't run them tiny. Its Wav2Vec2 is right, but moves more bytes.
NOT_IN_5_0 = dict.fromkeys(["dbrx", "deepseek_v32", "exaone4", "jamba", "qwen2_5_vl"], NO_PLAIN_MODEL)
ON_THIS_RELEASE = NOT_IN_5_0 | {"wav2vec2": GATHERS} if IS_TRANSFORMERS_5_0 else {}
SAMPLES = {
    "causal": ["jamba", "qwen3_next", "deepseek_v32", "llama4_text", "dbrx", "bloom", "gpt_bigcode"],
    "masked-lm": ["distilbert", "modernbert", "longformer"],
    "seq2seq": ["t5", "bart"],
    "image-classification": ["swin", "convnext"],
    "speech-seq2seq": ["whisper"],
    "ctc": ["wav2vec2"],
    "image-text-to-text": ["llava", "qwen2_5_vl"],
}


def assert_all_pass(model_types, kind="causal"):
    reports = sweep(model_types, [pool_of(2, "cpu"), pool_of(3, "cpu")], kind=kind)
    assert len(reports) == len(model_types)
    unexpected = [each for each in reports if each.verdict not in (PASSES, ON_THIS_RELEASE.get(each.model_type))]
    assert {each.model_type: each.outcomes for each in unexpected} == {}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.long
def test_a_sample_of_the_types_that_transformers_has_a_plan_for():
    assert_all_pass(random.Random(0).sample(sorted(set(planned_types()) - FALLS_BACK), 16))


@pytest.mark.slow
@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.exhaustive
def test_each_kind_of_model(kind):
    assert_all_pass(SAMPLES[kind], kind)


def real_inputs(name):
    if "vit" in name:
        return {"pixel_values": torch.randn(1, 3, 224, 224)}
    if "whisper" in name:
        return {"input_features": torch.randn(1, 80, 3000) / 4}
    text = "translate English to German: The house is wonderful, and the garden behind it is full of old apple trees."
    return transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").to(device())


REAL = {
    "google-t5/t5-small": transformers.AutoModelForSeq2SeqLM,
    "google/vit-base-patch16-224": transformers.AutoModelForImageClassification,
    "openai/whisper-tiny": transformers.AutoModelForSpeechSeq2Seq,
    "FacebookAI/roberta-base": transformers.AutoModelForMaskedLM,
}


@pytest.mark.slow
@on_ranks(3, name=exhaustive_except(REAL, "google-t5/t5-small"))
@torch.no_grad()
def test_real_weights_match_one_process(name):
    model, inputs = from_pretrained(name, auto_class=REAL[name]), real_inputs(name)
    reference = REAL[name].from_pretrained(name).to(device())
    with without_fallback():
        if model.config.is_encoder_decoder:
            found, expected = (each.generate(**inputs, max_new_tokens=8) for each in (model, reference))
            assert torch.equal(found, expected)
            inputs = {**inputs, "decoder_input_ids": expected}
        assert_matches(model(**inputs).logits, reference(**inputs).logits, rtol=1e-4, atol=1e-3)
