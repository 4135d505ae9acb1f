"""SmolLM2-135M beside Hugging Face's tensor parallelism, and beside one process that has all the cores."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

import sharded
from sharded.comm import group_of, joint_call
from sharded.models.entry import InputCheck
from tools.benchmarks.timing import OURS, RANKS, Row, device, now, take_turns

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS, PREFILL_TOKENS = 7, 24, 512
# Its stock plan fails on this model's 9 heads. This is the best that works, and it replicates attention.
HUGGING_FACE, ONE_PROCESS = "HF TP (attention replicated)", "one process"
_HF_PLAN = {f"model.layers.*.self_attn.{name}_proj": "unit_colwise" for name in "qkv"}
_HF_PLAN["model.layers.*.self_attn.o_proj"] = "unit_rowwise"


@cache
def model(contender: str) -> Any:
    import transformers
    from transformers.distributed import DistributedConfig

    transformers.logging.disable_progress_bar()
    load = sharded.from_pretrained if contender == OURS else transformers.AutoModelForCausalLM.from_pretrained
    if contender == HUGGING_FACE:
        return load(MODEL, dtype=torch.float32, distributed_config=DistributedConfig(tp_size=RANKS, tp_plan=_HF_PLAN))
    return load(MODEL, dtype=torch.float32).to(device())


class Clock:
    """A streamer for `generate` that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, token: torch.Tensor) -> None:
        self.times.append(now())

    def end(self) -> None:
        pass


@torch.no_grad()
def decode(contender: str) -> tuple[torch.Tensor, float]:
    """The tokens, and seconds for each after the first."""
    ids, clock = torch.arange(100, 100 + PROMPT_TOKENS, device=device())[None], Clock()
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False, "streamer": clock}
    tokens = model(contender).generate(ids, attention_mask=torch.ones_like(ids), **options)
    return tokens.cpu(), (clock.times[-1] - clock.times[1]) / (NEW_TOKENS - 1)


@torch.no_grad()
def prefill(contender: str) -> tuple[torch.Tensor, float]:
    """The last token's logits, which are all that `generate` asks for, and the seconds."""
    ids, run = torch.arange(100, 100 + PREFILL_TOKENS, device=device())[None], model(contender)
    start = now()
    logits = run(ids, logits_to_keep=1).logits
    return logits.cpu(), now() - start


def staying_in_step(rounds: int) -> list[Row]:
    """The check of a decode step's inputs, and the meeting at the step's end, beside the whole step."""
    split, group, calls = model(OURS), group_of(None), []
    ids = torch.arange(100, 100 + 2 * PROMPT_TOKENS, device=device()).view(2, -1)
    mask = (ids > 100).long()  # without padding, `generate` would pass no mask
    with split.register_forward_pre_hook(lambda module, args, kwargs: calls.append(kwargs), with_kwargs=True):
        split.generate(ids, attention_mask=mask, min_new_tokens=2, max_new_tokens=2)
    inputs, check = calls[-1], InputCheck(split, group)
    cache = next(each for each in inputs.values() if hasattr(each, "crop"))

    def step() -> None:
        cache.crop(-1)
        split(**inputs)

    def meet() -> None:
        with joint_call(group, "a call"):
            pass

    parts = {"the check of its inputs": lambda: check(split, (), inputs), "the meeting at its end": meet}
    return [
        Row(f"SmolLM2-135M decode, {name}", take_turns({OURS: part, "the whole step": step}, rounds))
        for name, part in parts.items()
    ]


def language_model(pool: sharded.Pool, rounds: int) -> list[Row]:
    def run(work: Callable[[str], tuple[torch.Tensor, float]], contender: str) -> tuple[torch.Tensor, float]:
        results = [work(contender)] if contender == ONE_PROCESS else pool.run(work, contender)
        return max(results, key=lambda result: result[1])

    rows, contenders = [], (OURS, HUGGING_FACE, ONE_PROCESS)
    for name, work in ("decode, a token", decode), (f"prefill of {PREFILL_TOKENS} tokens", prefill):
        *others, expected = (run(work, contender)[0] for contender in contenders)
        for result in others:
            torch.testing.assert_close(result, expected, rtol=0, atol=1e-3)
        turns = [[run(work, contender)[1] for contender in contenders] for _ in range(rounds)]
        samples = dict(zip(contenders, map(list, zip(*turns, strict=True)), strict=True))
        rows.append(Row(f"SmolLM2-135M {name}", samples))
    return rows
