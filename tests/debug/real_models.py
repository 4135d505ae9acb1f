"""Counts how often `sharded compare` errs on real models: python -m tests.debug.real_models FOLDER

It records each model in one process and split, unless FOLDER has that already. Every pair of tensors should match.
Then it zeroes a token, a feature or a head in a sample of the split run's tensors, which should be found and named.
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
from sharded.debug.closeness import Tolerance, difference, lost_box
from sharded.debug.pieces import Whole

RUNS = [  # the model, the dtype and the ranks
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16", 2),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16", 3),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "float16", 3),
    ("distilbert/distilgpt2", "bfloat16", 3),
    ("openai-community/gpt2", "bfloat16", 2),
    ("google-bert/bert-base-uncased", "bfloat16", 2),
]
SAMPLE = 50  # tensors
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


Pair = tuple[reading.Key, torch.Tensor, torch.Tensor]


def pairs(baseline: Path, target: Path) -> Iterator[Pair]:
    dumps = reading.Dump(baseline), reading.Dump(target)
    expected, found = dumps[0].tensors(dumps[1]), dumps[1].tensors(dumps[0])
    for key in expected:
        yield key, *(Whole(reading.load(files[key]).pieces, Tolerance()).value for files in (expected, found))


def losses_in(tensor: torch.Tensor, choices: random.Random) -> dict[str, tuple]:
    _, tokens, features = tensor.shape
    token, start = choices.randrange(tokens), choices.randrange(0, features, HEAD)
    head = slice(start, start + HEAD)
    return {
        "token": (0, token),
        "feature": (0, slice(None), choices.randrange(features)),
        "head": (0, slice(None), head),
        "one token's head": (0, token, head),
    }


def outcome(expected: torch.Tensor, found: torch.Tensor, part: tuple) -> str:
    """Zeroes the part. It counts as named if the reported box differs from it by at most a tenth."""
    lost = torch.zeros_like(expected, dtype=torch.bool)
    lost[part] = True
    found = found.masked_fill(lost, 0)
    worst = difference(expected, found, Tolerance()).worst
    if worst is None:
        return "missed"
    named = torch.zeros_like(lost)
    if box := lost_box(expected, found, worst):
        named[box] = True
    return "named" if (named ^ lost).sum() <= lost.sum() / 10 else "found"


def measure(tensors: list[Pair], sample: int = SAMPLE) -> tuple[list[reading.Key], Counter[tuple[str, str]]]:
    """The false alarms, and how often each kind of loss has each outcome."""
    alarms = [key for key, expected, found in tensors if difference(expected, found, Tolerance()).count]
    choices = random.Random(0)
    prompts = [pair for key, *pair in tensors if key.step == 0 and pair[0].ndim == 3 and pair[0].shape[2] % HEAD == 0]
    outcomes: Counter[tuple[str, str]] = Counter()
    for expected, found in choices.sample(prompts, sample):
        for kind, part in losses_in(expected, choices).items():
            outcomes[kind, outcome(expected, found, part)] += 1
    return alarms, outcomes


if __name__ == "__main__":
    for name, dtype, ranks in RUNS:
        folder = Path(sys.argv[1], name.split("/")[1], dtype)
        baseline, target = folder / "1", folder / str(ranks)
        if not baseline.exists():
            run(name, dtype, baseline, False)
        if not target.exists():
            sharded.spawn(run, ranks, name, dtype, target, True, device="cpu")
        tensors = list(pairs(baseline, target))
        alarms, outcomes = measure(tensors)
        print(f"{name}, {dtype}, {ranks} ranks: {len(alarms)} false alarms in {len(tensors)} tensors")
        print(
            "  " + ", ".join(f"{kind} {what}: {count}" for (kind, what), count in sorted(outcomes.items())), flush=True
        )
