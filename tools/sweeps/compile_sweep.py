"""Compiles each transformers model type, tiny and split over ranks, as one graph, and compares it with eager mode.

Usage: python -m tools.sweeps.compile_sweep [TYPE ...] [--kind KIND] [--ranks N] [--backend NAME]
It exits with 1 if a type gives a wrong answer, or fails to compile although the plain model does.
"""

import copy
import inspect
import sys
import warnings
from collections import Counter
from functools import partial
from typing import Any

import torch
import transformers

import sharded
from tools.sweeps.model_runs import LONG, SHORT
from tools.sweeps.type_sweep import FAILS, NOT_PLAIN_EITHER, WRONG, parser_for, reason_of, sweep
from tools.tiny.models import KINDS, example_inputs, tiny_model

SAME, SAME_WITHOUT_CACHE = "passes", "passes, and gathers its cache"
NO_MORE, MORE = "passes with other collectives", "passes with more collectives"


@torch.no_grad()
def try_type(model_type: str, kind: str, backend: str) -> tuple[str, str]:
    """Runs on every rank. Returns a verdict and its reason."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    try:
        plain = tiny_model(model_type, KINDS[kind][0])
        batches = [example_inputs(plain, length) for length in (SHORT, LONG)]
        expected = [plain(**each).logits for each in batches]
    except Exception as error:
        return NOT_PLAIN_EITHER, reason_of(error)
    model = sharded.parallelize(copy.deepcopy(plain))
    try:
        found, collectives = _run(_compiled(model, backend), batches)
    except Exception as error:
        try:
            _run(_compiled(plain, backend), batches)
        except Exception:
            return NOT_PLAIN_EITHER, reason_of(error)
        return FAILS, reason_of(error)
    if not all(torch.allclose(*pair, rtol=1e-3, atol=1e-3) for pair in zip(found, expected, strict=True)):
        return WRONG, ""
    if collectives == _run(model, batches)[1]:
        return SAME, ""
    if "use_cache" in inspect.signature(plain.forward).parameters:
        batches = [each | {"use_cache": False} for each in batches]
        collectives = _run(_compiled(model, backend), batches)[1]
    eager = _run(model, batches)[1]
    if collectives == eager:
        return SAME_WITHOUT_CACHE, ""
    verdict = MORE if _cost(collectives) > _cost(eager) else NO_MORE
    return verdict, f"{dict(collectives)}, and eagerly {dict(eager)}"


def _cost(collectives: Counter[str]) -> int:
    """An all-reduce does the work of a reduce-scatter and an all-gather."""
    return collectives.total() + collectives["all_reduce"]


def _compiled(model: Any, backend: str) -> Any:
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend=backend)


def _run(model: Any, batches: list[dict]) -> tuple[list[torch.Tensor], Counter[str]]:
    with sharded.trace() as traced:
        logits = [model(**each).logits for each in batches]
    return logits, Counter(event.kind for event in traced.events)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--backend", default="eager", help="of torch.compile (%(default)s, which is quick)")
    args = parser.parse_args()
    sys.exit(sweep(partial(try_type, backend=args.backend), args))
