"""Whole models beside Hugging Face's tensor parallelism, and beside one process that has all the cores."""

import statistics
import tempfile
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch

import sharded
from tools.benchmarks.timing import OURS, RANKS, Row, Samples, Timers, device, in_turns, now, turn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS, PREFILL_TOKENS = 7, 24, 512
# Its stock plan fails on this model's 9 heads. This is the best that works, and it replicates attention.
HUGGING_FACE, ONE_PROCESS = "HF TP", "one process"
READING = "reading the weights"  # a yardstick, and not a peer
_HF_PLAN = {f"model.layers.*.self_attn.{name}_proj": "unit_colwise" for name in "qkv"}
_HF_PLAN["model.layers.*.self_attn.o_proj"] = "unit_rowwise"


def load(contender: str, name: str = MODEL, dtype: torch.dtype = torch.float32) -> Any:
    import transformers
    from transformers.distributed import DistributedConfig

    transformers.logging.disable_progress_bar()
    loader = sharded.from_pretrained if contender == OURS else transformers.AutoModelForCausalLM.from_pretrained
    if contender == HUGGING_FACE:
        settings = DistributedConfig(tp_size=RANKS, tp_plan=_HF_PLAN if name == MODEL else None)
        return loader(name, dtype=dtype, distributed_config=settings)
    return loader(name, dtype=dtype).to(device())


_loaded = cache(load)


def model(contender: str, name: str = MODEL, dtype: torch.dtype = torch.float32) -> Any:
    return _loaded(contender, name, dtype)  # with all arguments, so that equal calls share one model


class Clock:
    """A streamer for `generate` that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, token: torch.Tensor) -> None:
        self.times.append(now())

    def end(self) -> None:
        pass


def generate(
    model: Any, batch: int = 1, prompt_tokens: int = PROMPT_TOKENS, **options: Any
) -> tuple[torch.Tensor, float]:
    """The tokens, and the median seconds of the steps after the prefill."""
    ids, clock = torch.arange(100, 100 + batch * prompt_tokens, device=device()).view(batch, -1), Clock()
    # `min_new_tokens` would add two logits processors, which plain greedy decoding doesn't have.
    options |= {"eos_token_id": None, "max_new_tokens": NEW_TOKENS, "do_sample": False, "streamer": clock}
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return tokens.cpu(), statistics.median(end - start for start, end in pairwise(clock.times[1:]))


def decode(
    contender: str, name: str = MODEL, dtype: torch.dtype = torch.float32, **options: Any
) -> tuple[torch.Tensor, float]:
    return generate(model(contender, name, dtype), **options)


@torch.no_grad()
def prefill(contender: str, name: str = MODEL, dtype: torch.dtype = torch.float32) -> tuple[torch.Tensor, float]:
    """The last token's logits, which are all that `generate` asks for, and the seconds."""
    ids, run = torch.arange(100, 100 + PREFILL_TOKENS, device=device())[None], model(contender, name, dtype)
    start = now()
    logits = run(ids, logits_to_keep=1).logits
    return logits.cpu(), now() - start


@cache
def _as_large_as_own_weights(name: str) -> torch.Tensor:
    parameters = model(OURS, name).parameters()
    count = sum((each.local_tensor() if hasattr(each, "local_tensor") else each).numel() for each in parameters)
    return torch.ones(2, count // 2, device=device())


def _read_weights(name: str) -> float:
    """On all ranks at once, by the faster of torch's sum, which reads one stream, and its dot, which reads two."""
    weights = _as_large_as_own_weights(name)
    return min(turn(read, 5) for read in (weights.sum, partial(torch.dot, *weights)))


def reading(pool: sharded.Pool, name: str) -> Timers:
    return {READING: lambda: pool.run(_read_weights, name)[0]}


Work = Callable[[str], tuple[torch.Tensor, float]]


def _run(pool: sharded.Pool, work: Work, contender: str) -> tuple[torch.Tensor, float]:
    results = [work(contender)] if contender == ONE_PROCESS else pool.run(work, contender)
    return max(results, key=lambda result: result[1])


def race(
    pool: sharded.Pool, work: Work, contenders: list[str], rounds: int, others: Timers | None = None, oracle: str = ""
) -> Samples:
    """All must agree with `oracle`, or without one, with the last contender. `others` take turns too."""
    *results, expected = (_run(pool, work, each)[0] for each in [*contenders, oracle] if each)
    for result in results:
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-3)
    timers: Timers = {each: lambda each=each: _run(pool, work, each)[1] for each in contenders}
    return in_turns(timers | (others or {}), rounds)


def language_model(pool: sharded.Pool, rounds: int) -> list[Row]:
    contenders = [OURS, HUGGING_FACE, ONE_PROCESS]
    return [
        Row("SmolLM2-135M decode, a token", race(pool, decode, [OURS, HUGGING_FACE], rounds)),
        Row(f"SmolLM2-135M prefill of {PREFILL_TOKENS} tokens", race(pool, prefill, contenders, rounds)),
    ]


def model_with_experts(pool: sharded.Pool, rounds: int) -> list[Row]:
    """A Mixtral with random weights, whose sizes transformers' own plan can divide."""
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 8, "vocab_size": 8192}
    config = transformers.MixtralConfig(num_attention_heads=8, num_key_value_heads=4, **sizes)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        transformers.MixtralForCausalLM(config).save_pretrained(folder)
        contenders = [OURS, HUGGING_FACE, ONE_PROCESS]
        samples = race(pool, partial(decode, name=folder), contenders, rounds, reading(pool, folder))
    return [Row("a small Mixtral's decode, a token", samples)]
