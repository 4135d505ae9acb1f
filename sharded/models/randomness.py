"""Lets ranks draw the same random numbers for a while, whatever their seeds are."""

import ctypes
import json
import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from sharded.comm import Group, joint_call
from sharded.comm.agreement.on_device import is_capturing
from sharded.errors import DifferentInputs

_is_in_step = ContextVar("is_in_step", default=False)


class _Torch:
    """Each kind of generator has a `state` that is quick to read and compare, and a text from which it can be set."""

    name = "torch"

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def state(self) -> bytes:
        state = self._generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.nbytes)

    def text_of(self, state: bytes) -> str:
        return state.hex()

    def set(self, text: str) -> None:
        self._generator.set_state(torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8))


class _Python:
    name = "Python's random"
    state, text_of = staticmethod(random.getstate), staticmethod(json.dumps)

    def set(self, text: str) -> None:
        version, words, spare = json.loads(text)
        random.setstate((version, tuple(words), spare))


class _NumPy:
    name = "NumPy"

    def __init__(self, numpy: Any) -> None:
        self._numpy = numpy

    def state(self) -> dict[str, Any]:
        state = self._numpy.random.get_state(legacy=False)
        if state["bit_generator"] != "MT19937":  # the user has swapped it, and others may hold arrays anywhere
            return json.loads(json.dumps(state, default=self._numpy.ndarray.tolist))
        state["state"]["key"] = state["state"]["key"].tobytes()
        return state

    def text_of(self, state: dict[str, Any]) -> str:
        return json.dumps(state, default=lambda key: self._numpy.frombuffer(key, "uint32").tolist())

    def set(self, text: str) -> None:
        self._numpy.random.set_state(json.loads(text))


def _generators(gpu: torch.device | None) -> list[Any]:
    generators: list[Any] = [_Torch(torch.default_generator), _Python()]
    if numpy := sys.modules.get("numpy"):  # torch imports it if it is installed
        generators.append(_NumPy(numpy))
    if gpu:
        generators.append(_Torch(torch.cuda.default_generators[gpu.index]))
    return generators


def _gpu_of(model: nn.Module) -> torch.device | None:
    if not torch.cuda.is_initialized():
        return None
    return next((each.device for each in model.parameters() if each.is_cuda), None)


@contextmanager
def first_ranks_random_numbers(group: Group, model: nn.Module) -> Iterator[None]:
    """A rank that was seeded as rank 0 stays in step with it. Any other gets its own state back afterwards."""
    gpu = _gpu_of(model)
    generators = _generators(gpu)
    own = [each.text_of(each.state()) for each in generators]
    firsts = group.all_gather_json(None if group.rank else own, "sharing rank 0's random numbers")[0]
    different = [each for each in zip(generators, own, firsts, strict=False) if each[1] != each[2]]
    for generator, _, first in different:
        generator.set(first)
    try:
        with _in_step(), torch.cuda.device(gpu) if gpu else nullcontext():  # a new thread's current GPU is the first
            yield
    finally:
        for generator, mine, _ in different:
            generator.set(mine)


@contextmanager
def _in_step() -> Iterator[None]:
    token = _is_in_step.set(True)
    try:
        yield
    finally:
        _is_in_step.reset(token)


def is_in_step() -> bool:
    return _is_in_step.get()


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
        if is_in_step() or is_capturing():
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
            first_ranks_random_numbers(group, self._model) if is_new else _in_step(),
        ):
            before = [each.state() for each in generators]
            yield
            ending.own = _starts_of_draws(generators, before)
        if ending.of_ranks is None and (is_new or any(key.startswith(_Torch.name) for key in ending.own or ())):
            # Over NCCL alone, the ranks don't meet at the end of a call. Other threads often use the other generators.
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
                    f"{op}: this call drew random numbers from {key.rpartition(' ')[0]}, unlike those before it, and "
                    "the ranks' seeds differ. Seed all ranks alike, or repeat the call, "
                    "which then takes rank 0's numbers."
                )


def _starts_of_draws(generators: list[Any], before: list[Any]) -> dict[str, int] | None:
    """For each generator that has been used, a digest of the state that it had."""
    starts = {
        f"{generator.name} {at}": zlib.crc32(generator.text_of(state).encode())
        for at, (generator, state) in enumerate(zip(generators, before, strict=True))
        if generator.state() != state
    }
    return starts or None
