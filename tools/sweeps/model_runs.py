"""Runs a model, plain or split, and records what it computes and communicates."""

import warnings
from contextlib import redirect_stdout
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel

import sharded
from sharded.comm.tracing import Event

# From 16 tokens on, the library splits the residual stream by token. Neither length divides by 2 or 3.
SHORT, LONG = 7, 19
NEW_TOKENS = 5

Inputs = dict[str, Tensor]


class Run(NamedTuple):
    results: dict[str, Tensor]
    # For each batch, the collectives of each decode step. A model that doesn't generate has one step: its forward.
    steps: dict[str, list[list[Event]]]
    fallbacks: list[str]
    parameter_bytes: int


@torch.no_grad()
def run_model(model: PreTrainedModel, short: Inputs, long: Inputs, generates: bool) -> Run:
    doubled = {name: torch.cat([tensor, tensor]) for name, tensor in short.items()}
    results, steps = {}, {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sharded.FallbackWarning)
        for batch, inputs in {"short": short, "long": long, "doubled": doubled}.items():
            with sharded.trace() as traced:
                results[f"logits of the {batch} batch"] = model(**inputs).logits
            steps[batch] = [traced.events]
            if generates:
                tokens, scores, steps[batch] = greedy(model, inputs)
                results |= {f"decoding scores of the {batch} batch": scores, f"tokens of the {batch} batch": tokens}
    for name, result in results.items():
        if type(result) is not Tensor:
            raise TypeError(f"the {name} are a {type(result).__name__}, not a plain tensor")
    fallbacks = [str(each.message) for each in caught if issubclass(each.category, sharded.FallbackWarning)]
    held = [each.local_tensor() if isinstance(each, sharded.ShardedTensor) else each for each in model.parameters()]
    return Run(results, steps, fallbacks, sum(each.nbytes for each in held))


def greedy(model: PreTrainedModel, inputs: Inputs) -> tuple[Tensor, Tensor, list[list[Event]]]:
    """The tokens, the scores that chose them, and the collectives of each step after the prompt."""
    all_scores, steps = [], []

    def end_step(_: Tensor, scores: Tensor) -> Tensor:
        all_scores.append(scores.clone())
        steps.append(traced.events.copy())
        traced.events.clear()
        return scores

    with sharded.trace() as traced, redirect_stdout(None):  # a model may print at each step
        tokens = model.generate(
            **{name: tensor.clone() for name, tensor in inputs.items()},  # BLIP writes to them
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            num_beams=1,
            logits_processor=LogitsProcessorList([end_step]),
        )
    return tokens, torch.stack(all_scores), steps[1:]


def decodes_from_cache(model: PreTrainedModel, inputs: Inputs) -> bool:
    """Whether a plain model's decode step takes only the newest tokens. A few old ones take the whole text again."""
    lengths = []

    def note_length(_: object, args: tuple, kwargs: dict) -> None:
        ids = kwargs.get("decoder_input_ids", kwargs.get("input_ids"))
        lengths.append(0 if ids is None else ids.shape[1])

    with model.register_forward_pre_hook(note_length, with_kwargs=True):
        greedy(model, inputs)
    return len(set(lengths[-2:])) <= 1
