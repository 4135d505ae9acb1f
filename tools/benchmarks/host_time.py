"""The host's time for a forward pass on the NCCL path, which bounds a GPU's speed on a short prompt. It needs no GPU.

Torch's fake process group stands in for the other ranks, and the model is so narrow that its arithmetic costs nothing.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import sharded
from tools.benchmarks.decoding import PLAIN
from tools.benchmarks.timing import OURS, Row, in_turns

RANKS, LAYERS, WIDTH, HEADS = 4, 32, 32, 8
_CALLS = 10


def _llama(ranks: int = 1) -> Any:
    """With the widths that one of so many ranks has."""
    import transformers

    config = transformers.LlamaConfig(
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH // ranks,
        vocab_size=256 // ranks,
        head_dim=WIDTH // HEADS,
        num_attention_heads=HEADS // ranks,
        num_key_value_heads=HEADS // 2 // ranks,
        num_hidden_layers=LAYERS,
    )
    return transformers.LlamaForCausalLM(config).eval()


def _split_llama() -> Any:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    with mock.patch.object(dist, "get_backend_config", return_value="cpu:nccl"):
        return sharded.parallelize(_llama())


def _seconds_a_call(work: Callable[[], Any]) -> float:
    start = time.thread_time()
    for _ in range(_CALLS):
        work()
    return (time.thread_time() - start) / _CALLS


@torch.no_grad()
def host_time(rounds: int) -> Iterator[Row]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    models = {OURS: _split_llama(), PLAIN: _llama(RANKS)}
    try:
        for tokens in 1, 16:
            ids = torch.zeros(1, tokens, dtype=torch.long)
            timers = {name: partial(_seconds_a_call, partial(model, ids)) for name, model in models.items()}
            in_turns(timers, 1)
            yield Row(f"a forward pass of {tokens} token{'s' * (tokens > 1)}", in_turns(timers, rounds))
    finally:
        dist.destroy_process_group()
        torch.set_num_threads(threads)
