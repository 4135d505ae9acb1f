"""Lets ranks draw the same random numbers for a while, whatever their seeds are."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from sharded.comm import Group


@contextmanager
def first_ranks_random_numbers(group: Group, model: nn.Module) -> Iterator[None]:
    """A rank that was seeded as rank 0 stays in step with it. Any other gets its own state back afterwards."""
    # The model's GPU, since a new thread's current one is the first.
    gpu = next((each.device for each in model.parameters() if each.is_cuda), None)
    generators = [torch.default_generator]
    if gpu:
        generators.append(torch.cuda.default_generators[gpu.index])
    own = [bytes(generator.get_state().tolist()).hex() for generator in generators]
    states = zip(generators, own, group.all_gather_json(own)[0], strict=False)
    different = [(generator, mine, first) for generator, mine, first in states if mine != first]
    for generator, _, first in different:
        _set_state(generator, first)
    try:
        with torch.cuda.device(gpu) if gpu else nullcontext():
            yield
    finally:
        for generator, mine, _ in different:
            _set_state(generator, mine)


def _set_state(generator: torch.Generator, state: str) -> None:
    generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
