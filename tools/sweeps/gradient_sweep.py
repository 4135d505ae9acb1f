"""Compares the gradients of each transformers model type, tiny and split over ranks, with those of the plain model.

Usage: python -m tools.sweeps.gradient_sweep [TYPE ...] [--kind KIND] [--ranks N]
It exits with 1 if a gradient is wrong, or raises although the plain model's does not.
"""

import copy
import sys
import warnings
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

import sharded
from sharded.nn.weights import group_of_model
from tools.benchmarks.timing import whole
from tools.sweeps.model_runs import LONG, SHORT
from tools.sweeps.type_sweep import FAILS, NOT_PLAIN_EITHER, WRONG, parser_for, reason_of, sweep
from tools.tiny.models import KINDS, example_inputs, tiny_model

PASSES, FALLS_BACK, NOT_SPLIT = "passes", "passes with a fallback", "has nothing to split"
TOLERANCE = 1e-3  # as a share of a gradient's largest element


def try_type(model_type: str, kind: str) -> tuple[str, str]:
    """Each rank has another seed, and the plain model has rank 0's."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    try:
        plain = tiny_model(model_type, KINDS[kind].auto_class)
        untouched, batches = copy.deepcopy(plain), [example_inputs(plain, length) for length in (SHORT, LONG)]
        expected = _gradients(plain, batches, seed=0)
    except Exception as error:
        return NOT_PLAIN_EITHER, reason_of(error)
    try:
        model = sharded.parallelize(untouched)
        if not group_of_model(model):
            return NOT_SPLIT, ""
        with warnings.catch_warnings(record=True) as fallbacks:
            warnings.simplefilter("always", sharded.FallbackWarning)
            found = _gradients(model, batches, seed=dist.get_rank())
    except Exception as error:
        return FAILS, reason_of(error)
    # A gradient that is 0 in theory, such as that of a key's bias, is all rounding error.
    floor = TOLERANCE * max(each.abs().max() for each in expected.values())
    for name, gradient in expected.items():
        error = (found[name] - gradient).abs().max() / gradient.abs().max().clamp_min(floor)
        if not error <= TOLERANCE:
            return WRONG, f"{name} differs by {error:.1e} of the largest"
    return (FALLS_BACK, str(fallbacks[0].message)[:100]) if fallbacks else (PASSES, "")


def _gradients(model: Any, batches: list[dict], seed: int) -> dict[str, torch.Tensor]:
    """They accumulate over the batches, in train mode."""
    for batch in batches:
        transformers.set_seed(0)  # some models of speech mask with numpy's generator, which we don't share
        torch.manual_seed(seed)
        logits = model.train()(**batch).logits
        logits = logits.reshape(-1, logits.shape[-1])
        F.cross_entropy(logits, torch.arange(len(logits)) % logits.shape[-1]).backward()
    parameters = {name: each for name, each in model.named_parameters() if each.numel()}
    return {
        name: torch.zeros(each.shape) if each.grad is None else whole(each.grad) for name, each in parameters.items()
    }


if __name__ == "__main__":
    sys.exit(sweep(try_type, parser_for(__doc__).parse_args()))
