"""Generates with each transformers model type, tiny and split over ranks, and compares that with the plain model.

Usage: python -m tools.sweeps.replay_sweep [TYPE ...] [--kind KIND] [--ranks N] [--planned]
The texts pass the sliding window and outgrow the cache's first buffers. It exits with 1 if a result is wrong, or raises
although the plain model's does not.
"""

import copy
import sys
import warnings
from contextlib import redirect_stdout
from typing import Any
from unittest import mock

import torch
import transformers

import sharded
from sharded.models.decoding import cache_outline
from sharded.nn.weights import group_of_model
from tools.sweeps.type_sweep import FAILS, NOT_PLAIN_EITHER, WRONG, parser_for, reason_of, sweep
from tools.tiny.models import KINDS, example_inputs, planned_types, tiny_model

REPLAYS, EAGER, NOT_SPLIT = "replays", "runs eagerly", "has nothing to split"
PROMPT_TOKENS, NEW_TOKENS, FIRST_CAPACITY = 3, 24, 16  # tiny models have a window of 8
TOLERANCE = 1e-3  # as a share of the largest logit


def try_type(model_type: str, kind: str) -> tuple[str, str]:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    try:
        plain = tiny_model(model_type, KINDS[kind].auto_class)
        untouched, inputs = copy.deepcopy(plain), example_inputs(plain, PROMPT_TOKENS)
        expected = _generate(plain, inputs)
    except Exception as error:
        return NOT_PLAIN_EITHER, reason_of(error)
    try:
        model = sharded.parallelize(untouched)
        if not group_of_model(model):
            return NOT_SPLIT, ""
        with mock.patch.object(cache_outline, "_FIRST_CAPACITY", FIRST_CAPACITY):
            found = _generate(model, inputs)
    except Exception as error:
        return FAILS, reason_of(error)
    for name, result in expected.items():
        is_masked = result < -1e9
        error = (found[name] - result)[~is_masked].abs().max() / result[~is_masked].abs().max()
        if not error <= (TOLERANCE if result.is_floating_point() else 0) or not found[name][is_masked].lt(-1e9).all():
            return WRONG, f"the {name} differ by {error:.1e} of the largest"
    how = sharded.describe(model).splitlines()[0]
    return (REPLAYS, "") if how == "Decoding is replayed." else (EAGER, how.partition("because ")[2] or how)


def _generate(model: Any, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A padded batch, twice so that the second reuses the recordings, and once without scores."""
    model.generation_config.update(eos_token_id=None, forced_eos_token_id=None)
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "num_beams": 1}
    results = {}
    with redirect_stdout(None):  # a model may print at each step
        results["greedy tokens"] = model.generate(**copy.deepcopy(inputs), **options)
        for name in "logits", "logits of a second request":
            output = model.generate(
                **copy.deepcopy(inputs), **options, output_logits=True, return_dict_in_generate=True
            )
            results[name] = torch.stack(output["logits"])
    return results


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--planned", action="store_true", help="only the types with a plan in transformers")
    arguments = parser.parse_args()
    arguments.types = arguments.types or (planned_types() if arguments.planned else [])
    sys.exit(sweep(try_type, arguments))
