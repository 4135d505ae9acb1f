"""Counts how often `sharded compare` errs on real models: python -m tests.debug.real_models FOLDER [MODEL ...]

It records each model in one process and split, unless FOLDER has that already. Every pair of tensors should match.
Then it zeroes a token, a feature or a head of each tensor of the split run, which should be found and named.
"""

import random
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

import sharded
from sharded.debug import reading, record
from sharded.debug.closeness import Tolerance, difference
from sharded.debug.pieces import Whole

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google-bert/bert-base-uncased"
TEXT = (
    "The lighthouse keeper climbed the 112 steps every evening at six. From the top she could see the fishing boats "
    "return, one by one, and she wrote their names in a green book. In March 1921, two of them didn't come back. "
    "What had happened? Nobody in the village would say, and the book was never opened again."
)
DECODED = 3  # tokens that a causal model reads one at a time, after the others
HEAD = 64  # features


def run(name: str, dtype: str, folder: Path, is_split: bool) -> None:
    is_causal = "bert-" not in name
    auto_class = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    model = auto_class.from_pretrained(name, dtype=dtype)
    if is_split:
        sharded.parallelize(model)
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    with torch.inference_mode(), record(model, folder):
        output = model(ids[:, :-DECODED])
        for token in ids[0, -DECODED:] if is_causal else []:
            output = model(token.view(1, 1), past_key_values=output.past_key_values)


def pairs(baseline: Path, target: Path) -> Iterator[tuple[reading.Key, torch.Tensor, torch.Tensor]]:
    dumps = reading.Dump(baseline), reading.Dump(target)
    expected, found = dumps[0].tensors(dumps[1]), dumps[1].tensors(dumps[0])
    for key in expected:
        yield key, *(Whole(reading.load(files[key]).pieces, Tolerance()).value for files in (expected, found))
