"""Whole models beside Hugging Face's tensor parallelism, and beside one process that has all the cores."""

import tempfile
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

import sharded
from sharded.kernels.linear import linear
from sharded.models.generation import compiled_decoding
from tools.benchmarks.timing import OURS, RANKS, Row, Samples, device, now, turn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS, PREFILL_TOKENS = 7, 24, 512
# Its stock plan fails on this model's 9 heads. This is the best that works, and it replicates attention.
HUGGING_FACE, ONE_PROCESS = "HF TP", "one process"
READING = "reading the weights"  # a yardstick, and not a peer
_HF_PLAN = {f"model.layers.*.self_attn.{name}_proj": "unit_colwise" for name in "qkv"}
_HF_PLAN["model.layers.*.self_attn.o_proj"] = "unit_rowwise"


@cache
def model(contender: str, name: str = MODEL) -> Any:
    import transformers
    from transformers.distributed import DistributedConfig

    transformers.logging.disable_progress_bar()
    load = sharded.from_pretrained if contender == OURS else transformers.AutoModelForCausalLM.from_pretrained
    if contender == HUGGING_FACE:
        settings = DistributedConfig(tp_size=RANKS, tp_plan=_HF_PLAN if name == MODEL else None)
        return load(name, dtype=torch.float32, distributed_config=settings)
    return load(name, dtype=torch.float32).to(device())


class Clock:
    """A streamer for `generate` that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, token: torch.Tensor) -> None:
        self.times.append(now())

    def end(self) -> None:
        pass


@torch.no_grad()
def decode(contender: str, name: str = MODEL, compiles: bool = False) -> tuple[torch.Tensor, float]:
    """The tokens, and seconds for each after the first."""
    ids, clock = torch.arange(100, 100 + PROMPT_TOKENS, device=device())[None], Clock()
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False, "streamer": clock}
    if compiles:
        options |= compiled_decoding(fullgraph=True)
    tokens = model(contender, name).generate(ids, attention_mask=torch.ones_like(ids), **options)
    return tokens.cpu(), (clock.times[-1] - clock.times[1]) / (NEW_TOKENS - 1)


@torch.no_grad()
def prefill(contender: str) -> tuple[torch.Tensor, float]:
    """The last token's logits, which are all that `generate` asks for, and the seconds."""
    ids, run = torch.arange(100, 100 + PREFILL_TOKENS, device=device())[None], model(contender)
    start = now()
    logits = run(ids, logits_to_keep=1).logits
    return logits.cpu(), now() - start


@cache
def _as_large_as_own_weights(name: str) -> torch.Tensor:
    parameters = model(OURS, name).parameters()
    count = sum((each.local_tensor() if hasattr(each, "local_tensor") else each).numel() for each in parameters)
    return torch.ones(count // 1024, 1024, device=device())


def read_weights(name: str) -> float:
    """The seconds for one product with as many numbers as this rank's weights have, on all ranks at once."""
    weights = _as_large_as_own_weights(name)
    return turn(partial(linear, weights[:1].clone(), weights, None), 5)


Work = Callable[[str], tuple[torch.Tensor, float]]


def _run(pool: sharded.Pool, work: Work, contender: str) -> tuple[torch.Tensor, float]:
    results = [work(contender)] if contender == ONE_PROCESS else pool.run(work, contender)
    return max(results, key=lambda result: result[1])


def race(pool: sharded.Pool, work: Work, contenders: list[str], rounds: int, reads: str | None = None) -> Samples:
    """With `reads`, reading that model's weights takes turns too."""
    *others, expected = (_run(pool, work, contender)[0] for contender in contenders)
    for result in others:
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-3)
    samples: Samples = {contender: [] for contender in contenders}
    for _ in range(rounds):
        for contender in contenders:
            samples[contender].append(_run(pool, work, contender)[1])
        if reads:
            samples.setdefault(READING, []).append(pool.run(read_weights, reads)[0])
    return samples


def language_model(pool: sharded.Pool, rounds: int) -> list[Row]:
    contenders = [OURS, HUGGING_FACE, ONE_PROCESS]
    return [
        Row("SmolLM2-135M decode, a token", race(pool, decode, contenders, rounds, MODEL)),
        Row(f"SmolLM2-135M prefill of {PREFILL_TOKENS} tokens", race(pool, prefill, contenders, rounds)),
    ]


def compiled_model(pool: sharded.Pool, rounds: int) -> list[Row]:
    work, contenders, compile_times = partial(decode, compiles=True), [OURS, ONE_PROCESS], {}
    for contender in contenders:
        _run(pool, decode, contender)  # which loads the model
        start = now()
        _run(pool, work, contender)
        compile_times[contender] = [now() - start]
    return [
        Row("SmolLM2-135M compiling the decode step", compile_times),
        Row("SmolLM2-135M compiled decode, a token", race(pool, work, contenders, rounds, MODEL)),
    ]


def model_with_experts(pool: sharded.Pool, rounds: int) -> list[Row]:
    """A Mixtral with random weights, whose sizes transformers' own plan can divide."""
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 8, "vocab_size": 8192}
    config = transformers.MixtralConfig(num_attention_heads=8, num_key_value_heads=4, **sizes)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        transformers.MixtralForCausalLM(config).save_pretrained(folder)
        samples = race(pool, partial(decode, name=folder), [OURS, HUGGING_FACE, ONE_PROCESS], rounds, folder)
    return [Row("a small Mixtral's decode, a token", samples)]
