"""What it costs to compare the ranks' plain values, beside the same work with no notes taken."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import sharded
from sharded.comm import group_of
from tools.benchmarks import models, ops, training
from tools.benchmarks.timing import OURS, Contenders, Row, device, take_turns

UNCHECKED = "without notes"


def _with_and_without_notes(work: Callable[[], Any]) -> Contenders:
    ledger = group_of(None).ledger

    def run(notes: list | None) -> None:
        ledger.notes = notes
        work()
        ledger.notes = kept

    kept = ledger.notes
    return {OURS: partial(run, kept), UNCHECKED: partial(run, None)}


def _op(name: str, work: Callable[[], Any], rounds: int) -> Row:
    contenders = _with_and_without_notes(work)
    times = [ops.quickest_bursts(contenders) for _ in range(rounds)]
    return Row(name, {who: [each[who] for each in times] for who in contenders})


def _decode_step() -> Callable[[], Any]:
    model, calls = models.model(OURS), []
    ids = torch.arange(100, 100 + models.PROMPT_TOKENS, device=device())[None]
    with model.register_forward_pre_hook(lambda module, args, kwargs: calls.append(kwargs), with_kwargs=True):
        model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=2, max_new_tokens=2)
    cache = next(each for each in calls[-1].values() if hasattr(each, "crop"))
    return lambda: (cache.crop(-1), model(**calls[-1]))


def _training_step() -> Callable[[], Any]:
    import transformers

    model = sharded.parallelize(transformers.LlamaForCausalLM(transformers.LlamaConfig(**training.SIZES)).to(device()))
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4)
    ids = torch.arange(training.BATCH * training.TOKENS, device=device()).view(training.BATCH, -1)

    @torch.enable_grad()
    def step() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def cost_of_checks(rounds: int) -> list[Row]:
    x, small, rows, weight = (
        ops.ours(ops.draw(4, 8, 8), 0),
        ops.draw(8, 8),
        ops.ours(ops.draw(2, 256), 0),
        ops.draw(256, 64),
    )
    tiny_ops = {
        "add of two split tensors": lambda: x + x,
        "mul by a number": lambda: x * 2.5,
        "add of a plain [8, 8]": lambda: x + small,
        "matmul with a plain [256, 64]": lambda: rows @ weight,
    }
    steps = {"SmolLM2-135M, a decode step": _decode_step(), "a small Llama, a training step": _training_step()}
    return [_op(name, work, rounds) for name, work in tiny_ops.items()] + [
        Row(name, take_turns(_with_and_without_notes(work), 3 * rounds)) for name, work in steps.items()
    ]
