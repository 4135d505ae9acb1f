"""Greedy `generate` beside llama.cpp, one process, our eager mode and the time of reading the weights."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import sharded
from tools.benchmarks import llama_cpp
from tools.benchmarks.models import MODEL, ONE_PROCESS, PROMPT_TOKENS, decode, generate, load, model, race, reading
from tools.benchmarks.timing import OURS, RANKS, Row, Samples, Timers, device, in_turns, now

EAGER = "eager"
PLAIN = "plain transformers"  # on a model that is all overhead, so it is a yardstick too
LONG_PROMPT_TOKENS, BATCH = 2048, 8
_SLOW_ROUNDS = 2  # for work whose every round starts with a long prefill, or loads a model


def _first_request_extra() -> float:
    """How many seconds longer the first request to a new model takes than an equal one after it."""
    fresh, seconds = load(OURS), []
    for _ in range(3):
        torch.distributed.barrier()
        start = now()
        generate(fresh)
        seconds.append(now() - start)
    return seconds[0] - min(seconds[1:])


def _recording(pool: sharded.Pool, rounds: int) -> Iterator[Row]:
    for where, count in ("a process's first model", 1), ("a later model", rounds):
        yield Row(f"recording, {where}", {OURS: [max(pool.run(_first_request_extra)) for _ in range(count)]})


def _bfloat16(pool: sharded.Pool, rounds: int) -> Samples:
    """The tokens aren't compared, since bf16's rounding may change them."""

    def seconds(**options: bool) -> float:
        return max(each for _, each in pool.run(partial(decode, OURS, dtype=torch.bfloat16, **options)))

    timers: Timers = {OURS: seconds, EAGER: partial(seconds, disable_compile=True)}
    in_turns(timers, 1)
    return in_turns(timers, rounds)


def _narrow_llama(folder: str, rounds: int) -> Samples:
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 32, "vocab_size": 256}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=4, **sizes)).save_pretrained(folder)
    with sharded.Pool(1, device=device().type) as pool:
        samples = race(pool, partial(decode, name=folder), [OURS, ONE_PROCESS], rounds)
    return {OURS: samples[OURS], PLAIN: samples[ONE_PROCESS]}


def decoding(rounds: int) -> Iterator[Row]:
    """It starts its own ranks, so that the first request is the first that they see."""
    why_not = llama_cpp.why_missing() if device().type == "cpu" else "the ranks are on GPUs"
    if why_not:
        print(f"{llama_cpp.NAME} is left out, because {why_not}")
    with tempfile.TemporaryDirectory() as folder:
        path, slow_rounds = Path(folder, "model.gguf"), min(rounds, _SLOW_ROUNDS)
        if not why_not:
            llama_cpp.write(model(ONE_PROCESS), path)

        def peer(batch: int, prompt_tokens: int) -> Timers:
            return {} if why_not else {llama_cpp.NAME: llama_cpp.timer(path, batch, prompt_tokens)}

        with sharded.Pool(RANKS, device=device().type) as pool:
            yield from _recording(pool, slow_rounds)
            others = peer(1, PROMPT_TOKENS) | reading(pool, MODEL)
            yield Row("fp32 decode, a token", race(pool, decode, [OURS, ONE_PROCESS], rounds, others))
            yield Row("bf16 decode, a token", _bfloat16(pool, rounds))
            for name, batch, prompt_tokens, count in [
                (f"fp32 decode after {LONG_PROMPT_TOKENS} tokens, a token", 1, LONG_PROMPT_TOKENS, slow_rounds),
                (f"fp32 decode of a batch of {BATCH}, a step", BATCH, PROMPT_TOKENS, min(rounds, 3)),
            ]:
                work = partial(decode, batch=batch, prompt_tokens=prompt_tokens)
                yield Row(name, race(pool, work, [OURS], count, peer(batch, prompt_tokens), oracle=ONE_PROCESS))
        yield Row("a 32-layer Llama of width 32 on 1 rank, a token", _narrow_llama(folder, rounds))
