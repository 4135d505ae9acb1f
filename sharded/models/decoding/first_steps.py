"""The two eager steps that come before a step is replayed. Users get their results, whatever becomes of the recording.

The first is *watched*: it shows whose code a step runs and what state it changes. Before the second, the step is
*recorded*, and its first replay must give what that eager step gives.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sharded.comm import Group, tracing
from sharded.models.decoding.cache_outline import CacheOutline, Part, layers_of
from sharded.models.decoding.model_state import ModelState
from sharded.models.decoding.recording import Recording, StepInputs
from sharded.models.randomness import state_of_generators
from sharded.replay.calls import CannotReplay
from sharded.replay.code import Code

_CHANGES_STATE = "a step changes an attribute of a module"


class Step(NamedTuple):
    """One that is about to run."""

    call: Callable[..., Any]
    inputs: StepInputs
    outline: CacheOutline
    state: ModelState

    def run_eagerly(self) -> Any:
        return self.call(**self.inputs.all_arguments)


def watch(step: Step, model: Any, code: Code) -> tuple[Any, str]:
    """Returns the step's output, and why it can't be replayed, or ""."""
    generators, cache = state_of_generators(model), step.inputs.cache
    with code.watching(type(cache), *map(type, layers_of(cache))):
        output = step.run_eagerly()
    if code.foreign:
        return output, f"a step runs {code.foreign}, which may depend on Python state"
    if state_of_generators(model) != generators:
        return output, "a step draws random numbers"
    return output, "" if step.state.is_unchanged() else _CHANGES_STATE


def record(step: Step, watched: StepInputs, group: Group) -> tuple[Any, Recording | str]:
    """Returns the step's output, and on all ranks a recording, or on all why there is none."""
    recording: Any = None

    def make() -> None:
        nonlocal recording
        _check_memory(step.outline)
        recording = Recording(step.call, watched, step.outline, group, step.state.snapshot.addresses)
        if not step.state.is_unchanged():
            raise CannotReplay(_CHANGES_STATE)

    def prepare() -> None:
        recording.cache.load(step.outline)
        recording.prepare(step.inputs)

    def compare() -> None:
        if not recording.gave_the_same_as(output, step.inputs.cache):
            raise CannotReplay("a replay gave other results than the eager step")

    if not (reason := _why_any_rank_fails(group, make)):
        why_not = _why_any_rank_fails(group, recording.check_capturable)
        if why_not := why_not or _why_any_rank_fails(group, recording.capture):
            recording.do_without_graph(why_not)
        reason = _why_any_rank_fails(group, prepare)
    if reason:
        recording = None  # so that the eager step has its memory
        return step.run_eagerly(), reason
    with tracing.paused():
        recording.run()
    output = step.run_eagerly()
    return output, _why_any_rank_fails(group, compare) or recording


def _why_any_rank_fails(group: Group, attempt: Callable[[], None]) -> str:
    """`attempt` doesn't communicate, so an error in it leaves the ranks in step, and only costs them the replay."""
    try:
        attempt()
        own = ""
    except Exception as error:
        own = reason_in(error)
    return next(filter(None, [own, *group.all_gather_json(own, "recording a decode step")]), "")


def reason_in(error: Exception) -> str:
    if isinstance(error, CannotReplay):
        return str(error)
    return f"preparing a replay raised {type(error).__name__}: {error}".splitlines()[0]


def _check_memory(outline: CacheOutline) -> None:
    """While a recording is checked, its cache lies beside the eager one, which then grows by a copy."""
    parts = [Part.of(each).local for layer in outline.growing for each in (layer.keys, layer.values)]
    if parts and parts[0].is_cuda:
        device = parts[0].device
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        size = sum(each.nbytes for each in parts)
        if size * (2 + outline.room.capacity / outline.length) > torch.cuda.mem_get_info(device)[0] + unused:
            raise CannotReplay("the GPU has no room for a second copy of the cache")
