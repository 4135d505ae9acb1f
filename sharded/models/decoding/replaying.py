"""Decides at each token, on all ranks alike, whether the decode step is replayed, recorded or run eagerly.

A step that has no recording is first *watched*: it runs eagerly, and shows whose code it runs and what state it
changes. At the next token it is *recorded*, and the first replay is compared with an eager step.
"""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded import compat
from sharded.comm import Group, tracing
from sharded.comm.intent import to_gather_json
from sharded.kernels import autocast
from sharded.models.decoding.cache_outline import CacheOutline, layers_of
from sharded.models.decoding.choices import stop_sharing_choices
from sharded.models.decoding.greedy import leaving_logits_split, only_the_best
from sharded.models.decoding.recording import Recording, StepInputs
from sharded.models.decoding.recordings import Entry, has_users_hook, is_known_function, obstacle, recordings_of
from sharded.models.inputs import named_inputs
from sharded.models.randomness import state_of_generators
from sharded.nn.weights import group_of_model
from sharded.nn.whole_tensors import WholeTensors
from sharded.replay.calls import CannotReplay
from sharded.replay.code import Code
from sharded.replay.snapshot import Snapshot
from sharded.tensor.sharded_tensor import ShardedTensor

_EAGER, _WATCH, _RECORD = "eager", "watch", "record"  # a rank's other vote is the number of a recording
_LONGEST_REST = 64  # steps between two tries
# Each length of an encoder's input needs its own recording, which only a longer text pays for.
_REST_WITH_AN_ENCODER = 16
_VOTING = "deciding how to run a decode step"


class _Watched(NamedTuple):
    key: Hashable
    inputs: StepInputs
    code: Code


def sample(original: Callable[..., Any], model: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Stands in for transformers' loop of greedy search and sampling, which gets its decode step as `self.__call__`."""
    group = group_of_model(model)
    if not group or args:
        return original(model, input_ids, *args, **kwargs)
    steps = _Steps(model, group, kwargs["generation_config"], kwargs["logits_processor"], input_ids.shape[1])
    try:
        return original(_WithSteps(model, steps), input_ids, **kwargs)
    finally:
        steps.let_go()


class _WithSteps:
    """The model, as the loop sees it. Other calls of the model, as a callback's, stay as they are."""

    def __init__(self, model: Any, steps: "_Steps") -> None:
        vars(self).update(_model=model, _steps=steps)

    def __call__(self, **arguments: Any) -> Any:
        return self._steps.run(arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)


class _Steps:
    """The decode steps of one request."""

    def __init__(self, model: Any, group: Group, config: Any, processors: Any, prompt_length: int) -> None:
        self._model, self._group, self._config = model, group, config
        self._recordings = recordings_of(model, group)
        wants_scores = config.return_dict_in_generate and (config.output_scores or config.output_logits)
        self._is_greedy = not (config.do_sample or wants_scores or any(map(_changes_scores, processors)))
        self._head = model.get_output_embeddings() if self._is_greedy and group.size > 1 else None
        self._spares_logits = self._may_spare_logits()
        self._steps_left = config.max_length - prompt_length - 1
        self._snapshot: Snapshot | None = None
        self._obstacle = ""
        self._whole: list[Tensor] = []
        self._versions: list[int] = []
        self._entry: Entry | None = None
        self._watched: _Watched | None = None
        self._tries = self._replays_in_a_row = 0
        self._rest = _REST_WITH_AN_ENCODER * bool(model.config.is_encoder_decoder)
        self._reason = "it is not recorded yet"

    def run(self, arguments: dict[str, Any]) -> Any:
        stop_sharing_choices()
        try:
            own = self._plan(arguments)
        except CannotReplay as reason:
            own, self._reason = _EAGER, str(reason)
        plan = self._agree(own, arguments)
        self._steps_left, self._rest = self._steps_left - 1, max(self._rest - 1, 0)
        if isinstance(plan, int):
            output = self._replay()
        else:
            watched, self._watched, self._replays_in_a_row = self._watched, None, 0
            self.let_go()
            if plan == _RECORD and watched:
                output = self._record(watched, arguments)
            else:
                output = self._watch(arguments) if plan == _WATCH else self._call(**arguments)
            self._versions = list(map(compat.version, self._whole))
        self._recordings.latest = "" if self._entry or (plan == _RECORD and not self._reason) else self._reason
        if self._spares_logits and type(output.logits) is ShardedTensor:
            output.logits = only_the_best(output.logits)
        return output

    def let_go(self) -> None:
        if entry := self._entry:
            self._entry = None
            self._recordings.give_back(entry)

    def _call(self, **arguments: Any) -> Any:
        with leaving_logits_split(self._model, self._head) if self._spares_logits else nullcontext():
            return self._model(**arguments)

    def _may_spare_logits(self) -> bool:
        """Only if no code but the loop's own could see them."""
        if self._head is None:
            return False
        model, tables = self._model, compat.global_hook_tables()[:2]
        tables += compat.forward_hook_tables(model) + compat.forward_hook_tables(self._head)
        functions = type(model).forward, type(model).__call__, model.forward, model._update_model_kwargs_for_generation
        return not has_users_hook(tables) and all(map(is_known_function, functions))

    def _plan(self, arguments: dict[str, Any]) -> str | int:
        """This rank's vote. If it is for a replay, the recording is ready to run."""
        if self._config.disable_compile:
            raise CannotReplay("disable_compile is set")
        if torch.is_grad_enabled() or compat.has_modes():
            raise CannotReplay("autograd or a torch function or dispatch mode is on")
        snapshot = self._current_snapshot()
        if self._versions != list(map(compat.version, self._whole)):
            raise CannotReplay("a weight has just been written, and the ranks have yet to compare it")
        self._inputs = inputs = StepInputs(arguments, self._model.config.is_encoder_decoder)
        state = snapshot.description, _settings(self._group), self._spares_logits, inputs.facts
        entry = self._entry
        if not (
            entry and entry.key[0] == state and entry.recording.cache.holds(inputs.cache) and entry.code.is_current()
        ):
            self.let_go()
            self._outline = CacheOutline(inputs.cache)
            self._key = state, self._outline.facts
            if not (entry := self._recordings.take(self._key)):
                return self._plan_without_recording()
            self._entry = entry
            entry.recording.cache.load(self._outline)
        try:
            entry.recording.prepare(inputs)
        except CannotReplay:
            self._discard()
            raise
        return entry.number

    def _current_snapshot(self) -> Snapshot:
        if self._snapshot and not self._snapshot.is_current():
            self._snapshot, self._whole = None, []
            self.let_go()
            self._back_off()
        if not self._snapshot:
            if self._rest and self._tries:
                raise CannotReplay(self._reason)
            self._snapshot, self._obstacle = Snapshot(self._model), obstacle(self._model, self._group)
            whole = WholeTensors(self._model).by_name().values() if self._group.size > 1 else ()
            self._whole = [each for each in whole if not each.is_inference()]
            self._versions = list(map(compat.version, self._whole)) if not self._tries else [-1]
        if self._obstacle:
            raise CannotReplay(self._obstacle)
        return self._snapshot

    def _plan_without_recording(self) -> str:
        if reason := self._recordings.why_given_up(self._key):
            raise CannotReplay(reason)
        if self._watched and self._watched.key == self._key and self._watched.code.is_current():
            return _RECORD
        if (
            self._watched
            and self._watched.key[0][0] is self._key[0][0]
            and self._outline.room == self._watched.key[1][0]
        ):
            self._reason = "its inputs or its cache change in shape or in Python state at each token"
        if self._rest or self._steps_left < 3:
            raise CannotReplay(self._reason)
        return _WATCH

    def _back_off(self) -> None:
        """A model that keeps changing would spend its time on recordings."""
        self._tries += 1
        self._rest = max(self._rest, min(2 ** (self._tries - 3), _LONGEST_REST) if self._tries > 3 else 0)

    def _discard(self) -> None:
        if entry := self._entry:
            self._entry = None
            entry.recording.let_go(is_kept=False)

    def _agree(self, own: str | int, arguments: dict[str, Any]) -> str | int:
        """The ranks compare the step's inputs with the same message."""
        group, spared = self._group, self._spares_logits
        if group.size == 1:
            return own
        group.ledger.note(type(self._model).__name__, named_inputs(arguments.items(), True), thorough=True)
        votes = group.all_gather_json(
            [own, self._may_spare_logits(), self._reason[:200] if own == _EAGER else ""], _VOTING
        )
        self._spares_logits = all(each[1] for each in votes)
        for rank, (plan, _, reason) in zip(group.global_ranks, votes, strict=True):
            if plan == _EAGER:
                self._reason = self._reason if own == _EAGER else f"on rank {rank}, {reason}"
                return _EAGER
        if self._spares_logits != spared:
            return _EAGER
        if all(each[0] == own for each in votes):
            return own
        self._discard()  # a recording is of no use without its peers
        return _WATCH

    def _replay(self) -> Any:
        recording = self._entry.recording  # type: ignore[union-attr]
        recording.run()
        output = recording.finish(self._inputs.cache)
        if self._group.ledger.on_device.count:
            connection = self._group.connection
            connection.settle(to_gather_json(_VOTING))
        self._replays_in_a_row += 1
        if self._replays_in_a_row == _LONGEST_REST:
            self._tries = 0
        return output

    def _watch(self, arguments: dict[str, Any]) -> Any:
        code, snapshot, generators = Code(), self._snapshot, state_of_generators(self._model)
        self._back_off()
        self._reason = "it is not recorded yet"
        with code.watching(type(self._inputs.cache), *map(type, layers_of(self._inputs.cache))):
            output = self._call(**arguments)
        if code.foreign:
            self._fail(f"a step runs {code.foreign}, which may depend on Python state", code)
        elif state_of_generators(self._model) != generators:
            self._fail("a step draws random numbers", code)
        elif not _is_as_before(snapshot, self._model):
            self._reason = "a step changes an attribute of a module"
        else:
            self._watched = _Watched(self._key, self._inputs, code)
        return output

    def _fail(self, reason: str, code: Code) -> None:
        self._reason = reason
        self._recordings.note_failure(self._key, reason, code)

    def _record(self, watched: _Watched, arguments: dict[str, Any]) -> Any:
        recording: Any = None

        def make() -> None:
            nonlocal recording
            _check_memory(self._outline)
            recording = Recording(self._call, watched.inputs, self._outline, self._group, snapshot.addresses)
            if not _is_as_before(snapshot, self._model):
                raise CannotReplay("a step changes an attribute of a module")
            recording.cache.load(self._outline)
            recording.prepare(self._inputs)

        def compare() -> None:
            if not recording.gave_the_same_as(output, self._inputs.cache):
                raise CannotReplay("a replay gave other results than the eager step")

        snapshot: Any = self._snapshot
        if not (reason := self._why_any_fails(make)):
            if self._why_any_fails(recording.capture):
                recording.graph = None
            with tracing.paused():
                recording.run()
        output = self._call(**arguments)
        if reason := reason or self._why_any_fails(compare):
            self._fail(reason, watched.code)
        else:
            self._reason = ""
            self._recordings.note_success(self._key)
            self._recordings.give_back(Entry(self._key, self._group.connection.count, watched.code, recording))
        return output

    def _why_any_fails(self, attempt: Callable[[], None]) -> str:
        """`attempt` doesn't communicate, so any error in it only means that the step stays eager."""
        try:
            attempt()
            own = ""
        except CannotReplay as reason:
            own = str(reason)
        except Exception as error:
            import os
            import traceback

            os.environ.get("TB") and traceback.print_exc()  # XXX
            own = f"recording it raised {type(error).__name__}: {error}".splitlines()[0]
        return next(filter(None, [own, *self._group.all_gather_json(own, _VOTING)]), "")


def _is_as_before(snapshot: Any, model: Any) -> bool:
    return snapshot.is_current() or Snapshot(model).description == snapshot.description


def _changes_scores(processor: Any) -> bool:
    return not getattr(processor, "leaves_scores_unchanged", False)


def _settings(group: Group) -> tuple:
    """What torch keeps outside the model, and a step's calls depend on."""
    backends = torch.backends.cuda
    return (
        id(group.connection.host),
        autocast.state(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        backends.matmul.fp32_precision,
        backends.flash_sdp_enabled(),
        backends.mem_efficient_sdp_enabled(),
        backends.cudnn_sdp_enabled(),
    )


def _check_memory(outline: CacheOutline) -> None:
    """While a recording is checked, its cache lies beside the eager one, which then grows by a copy."""
    if outline.growing and (device := outline.growing[0].keys.device).type == "cuda":
        size = sum(each.keys.nbytes + each.values.nbytes for each in outline.growing)
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if 3 * size > torch.cuda.mem_get_info(device)[0] + unused:
            raise CannotReplay("the GPU has no room for a second copy of the cache")
