"""Lets ranks draw the same random numbers from torch for a while, whatever their seeds are.

The generators of NumPy and Python are left alone, since loaders in other threads draw from them. Where a model's draws
from those differ, the ranks notice that in the tensors.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from sharded import compat
from sharded.comm import Group, joint_call
from sharded.comm.agreement.fingerprints import bytes_of
from sharded.comm.agreement.on_device import is_capturing
from sharded.errors import DifferentInputs
from sharded.models import context


def _generators(gpu: torch.device | None) -> list[torch.Generator]:
    return [torch.default_generator, *([torch.cuda.default_generators[gpu.index]] if gpu else [])]


def _states(generators: list[torch.Generator]) -> list[bytes]:
    with compat.out_of_sight():
        return [bytes_of(each.get_state()) for each in generators]


def _set_state(generator: torch.Generator, text: str) -> None:
    generator.set_state(torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8))


def _gpu_of(model: nn.Module) -> torch.device | None:
    if not torch.cuda.is_initialized():
        return None
    return next((each.device for each in model.parameters() if each.is_cuda), None)


def state_of_generators(model: nn.Module) -> list[bytes]:
    return _states(_generators(_gpu_of(model)))


@contextmanager
def first_ranks_random_numbers(group: Group, model: nn.Module) -> Iterator[None]:
    """A rank that was seeded as rank 0 stays in step with it. Any other gets its own state back afterwards."""
    gpu = _gpu_of(model)
    generators = _generators(gpu)
    own = [each.hex() for each in _states(generators)]
    firsts = group.all_gather_json(None if group.rank else own, "sharing rank 0's random numbers")[0]
    different = [each for each in zip(generators, own, firsts, strict=False) if each[1] != each[2]]
    for generator, _, first in different:
        _set_state(generator, first)
    try:
        with (
            context.changed(draws_in_step=True),
            torch.cuda.device(gpu) if gpu else nullcontext(),
        ):  # a new thread's current GPU is the first
            yield
    finally:
        for generator, mine, _ in different:
            _set_state(generator, mine)


class Draws:
    """Runs each call of a model as a joint call in which all ranks draw rank 0's random numbers.

    Sharing those takes a message, so it stops once a call has left the generators as they were. Later calls are still
    watched, and all ranks raise if one of them draws unequal numbers.
    """

    def __init__(self, model: nn.Module, group: Group) -> None:
        self._model, self._group = model, group
        self._has_drawn: dict[bool, bool] = {}  # by whether the model is in train mode

    @contextmanager
    def joint_call(self) -> Iterator[None]:
        group, op = self._group, type(self._model).__name__
        if context.current().draws_in_step or is_capturing():
            with joint_call(group, op):
                yield
            return
        has_drawn = self._has_drawn.get(self._model.training)
        if has_drawn or (torch.is_grad_enabled() and self._trains()):  # beside a training step, the message is nothing
            with joint_call(group, op), first_ranks_random_numbers(group, self._model):
                yield
            return
        is_new = has_drawn is None and not self._is_meta()
        generators = _generators(_gpu_of(self._model))
        self._has_drawn.pop(self._model.training, None)  # a call that raises leaves that unknown
        with (
            joint_call(group, op) as ending,
            first_ranks_random_numbers(group, self._model) if is_new else context.changed(draws_in_step=True),
        ):
            before = _states(generators)
            yield
            ending.own = _starts_of_draws(generators, before)
        if ending.of_ranks is None and (is_new or ending.own):
            # Over NCCL alone, the ranks don't meet at the end of a call.
            ending.of_ranks = group.all_gather_json(ending.own, f"the random numbers of {op}")
        if ending.of_ranks is None and has_drawn is not None:
            self._has_drawn[self._model.training] = has_drawn
        if ending.of_ranks is not None:
            self._learn([each or {} for each in ending.of_ranks], op)

    def _trains(self) -> bool:
        return any(each.training for each in self._model.modules())

    def _is_meta(self) -> bool:
        return next(self._model.parameters()).is_meta

    def _learn(self, starts: list[dict[str, int]], op: str) -> None:
        """What only some ranks have drawn is no part of the model's work, but a hook's or another thread's."""
        drawn = [key for key in starts[0] if all(key in each for each in starts)]
        self._has_drawn[self._model.training] = bool(drawn)
        for key in drawn:
            if any(each[key] != starts[0][key] for each in starts):
                raise DifferentInputs(
                    f"{op}: this call drew random numbers, unlike those before it, and "
                    "the ranks' seeds differ. Seed all ranks alike, or repeat the call, "
                    "which then takes rank 0's numbers."
                )


def _starts_of_draws(generators: list[torch.Generator], before: list[bytes]) -> dict[str, int] | None:
    """For each generator that has been used, a digest of the state that it had."""
    pairs = enumerate(zip(before, _states(generators), strict=True))
    return {str(at): zlib.crc32(state) for at, (state, now) in pairs if state != now} or None
