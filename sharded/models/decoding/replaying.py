"""Decides at each token, on all ranks alike, whether the decode step is replayed, tried or simply run eagerly."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded import compat
from sharded.comm import Group
from sharded.models.decoding import first_steps
from sharded.models.decoding.cache_outline import CacheOutline
from sharded.models.decoding.choices import stop_sharing_choices
from sharded.models.decoding.greedy import Logits
from sharded.models.decoding.model_state import ModelState, settings_of_torch
from sharded.models.decoding.recording import StepInputs
from sharded.models.decoding.recordings import Entry, Key, recordings_of
from sharded.models.inputs import named_inputs
from sharded.nn.weights import group_of_model
from sharded.replay.calls import CannotReplay
from sharded.replay.code import Code

_EAGER, _WATCH, _RECORD = "eager", "watch", "record"  # a rank's only other vote is the number of a recording
_VOTING = "deciding how to run a decode step"
_NOT_YET = "the request ended before its step was recorded"


def sample(original: Callable[..., Any], model: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Goes round transformers' loop of greedy search and sampling, which gets its decode step as `self.__call__`."""
    group = group_of_model(model)
    if not group or args:
        return original(model, input_ids, *args, **kwargs)
    request = _Request(model, group, kwargs["generation_config"], kwargs["logits_processor"], input_ids.shape[1])
    try:
        return original(_AsTheLoopSeesIt(model, request), input_ids, **kwargs)
    finally:
        with request.turn:
            request.give_back()


class _AsTheLoopSeesIt:
    """Only the loop's own calls of the model are steps. Others, as a callback's, stay as they are."""

    def __init__(self, model: Any, request: "_Request") -> None:
        vars(self).update(_model=model, _request=request)

    def __call__(self, **arguments: Any) -> Any:
        with self._request.turn:
            return self._request.step(arguments)

    def _prefill(self, *args: Any, **kwargs: Any) -> Any:
        with self._request.turn:
            return self._model._prefill(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)


class _Patience:
    """Spaces out the tries of a request whose model keeps changing, which would spend its time on recordings."""

    _FREE_TRIES, _LONGEST_REST = 3, 64

    def __init__(self, steps: int, is_wary: bool) -> None:
        self._steps_left, self._tries, self._replays_in_a_row = steps, 0, 0
        self._first_rest, self._rest = 16 if is_wary else 0, 0

    @property
    def is_resting(self) -> bool:
        return self._rest > 0

    @property
    def may_try(self) -> bool:
        return self._rest <= 0 and self._first_rest <= 0 and self._steps_left > 2

    def note_try(self) -> None:
        self._tries += 1
        if self._tries > self._FREE_TRIES:
            self._rest = min(2 ** (self._tries - self._FREE_TRIES), self._LONGEST_REST)

    def note_step(self, is_replayed: bool) -> None:
        self._steps_left, self._rest, self._first_rest = self._steps_left - 1, self._rest - 1, self._first_rest - 1
        self._replays_in_a_row = self._replays_in_a_row + 1 if is_replayed else 0
        if self._replays_in_a_row == self._LONGEST_REST:
            self._tries = 0


class _Watched(NamedTuple):
    key: Key
    inputs: StepInputs
    code: Code


class _Request:
    def __init__(self, model: Any, group: Group, config: Any, processors: Any, prompt_length: int) -> None:
        self._model, self._group, self._is_off = model, group, config.disable_compile
        self._has_encoder = bool(model.config.is_encoder_decoder)
        self._recordings, self._logits = recordings_of(model, group), Logits(model, config, processors)
        # Only a longer text pays for a recording that won't be reused, as one for the length of an encoder's input.
        is_wary = self._has_encoder or not self._recordings.have_paid()
        self._patience = _Patience(config.max_length - prompt_length - 1, is_wary)
        # On one rank, no collective refuses a second thread, so threads take turns.
        self.turn: Any = self._recordings.lock if group.size == 1 else nullcontext()
        self._state: ModelState | None = None
        self._entry: Entry | None = None  # the recording that is loaded with this request's cache
        self._watched: _Watched | None = None  # the step before this one, if it was
        self._reason = _NOT_YET  # why the step is eager
        self._key: Any = None
        self._step: Any = None  # both are made only for a step that doesn't go on with the recording of the last

    def step(self, arguments: dict[str, Any]) -> Any:
        stop_sharing_choices()
        try:
            own = self._own_vote(arguments)
        except Exception as error:  # nothing has run yet
            own, self._reason = _EAGER, first_steps.reason_in(error)
        choice = self._vote(own, arguments)
        output = self._replay() if isinstance(choice, int) else self._run_eagerly(choice, arguments)
        self._patience.note_step(isinstance(choice, int))
        self._recordings.note_step(self._reason, self._entry, was_recorded=choice == _RECORD)
        self._step = None  # or it would keep a cache that has been replaced
        return self._logits.made_whole(output)

    def give_back(self) -> None:
        if entry := self._entry:
            self._entry = None
            self._recordings.give_back(entry)

    def _drop(self) -> None:
        if entry := self._entry:
            self._entry = None
            entry.recording.let_go(is_kept=False)

    def _own_vote(self, arguments: dict[str, Any]) -> str | int:
        """This rank's vote. If that is for a replay, the recording is ready to run."""
        state = self._current_state()
        inputs = StepInputs(arguments, self._has_encoder)
        facts = settings_of_torch(self._group), self._logits.stay_split, inputs.facts
        if not (self._entry and self._entry.key.facts == facts and self._entry.still_serves(inputs.cache)):
            outline = CacheOutline(inputs.cache)
            self._key = Key(state.snapshot.description, facts, outline.room, outline.facts)
            self._step = first_steps.Step(self._logits.call_model, inputs, outline, state)
            if not (self._entry and self._entry.may_load_again(self._key)):
                self.give_back()
                self._entry = self._recordings.take(self._key)
            if not self._entry:
                return self._vote_for_first_step()
            self._entry.recording.cache.load(outline)
        try:
            self._entry.recording.prepare(inputs)
        except CannotReplay:
            self._drop()
            raise
        return self._entry.number

    def _current_state(self) -> ModelState:
        if self._is_off:
            raise CannotReplay("disable_compile is set")
        if torch.is_grad_enabled() or compat.has_modes():
            raise CannotReplay("autograd or a torch function or dispatch mode is on")
        if self._state and not self._state.is_unchanged():
            self._state = None
            if self._reason in ("", _NOT_YET):
                self._reason = "the model keeps changing"
            self.give_back()
            self._patience.note_try()
        if not self._state:
            if self._patience.is_resting:
                raise CannotReplay(self._reason)
            self._state = ModelState(self._model, self._group)
        if self._state.obstacle:
            raise CannotReplay(self._state.obstacle)
        if self._state.has_uncompared_weights():
            raise CannotReplay("a weight had just been written")
        return self._state

    def _vote_for_first_step(self) -> str:
        if reason := self._recordings.why_given_up(self._key):
            raise CannotReplay(reason)
        if watched := self._watched:
            if watched.key == self._key and watched.code.is_current():
                return _RECORD
            if watched.key.room == self._key.room:
                self._reason = "its inputs or its cache change in shape or in Python state at each token"
        if not self._patience.may_try:
            raise CannotReplay(self._reason or _NOT_YET)
        return _WATCH

    def _vote(self, own: str | int, arguments: dict[str, Any]) -> str | int:
        """The ranks compare the step's inputs with the same message."""
        group, logits, expected = self._group, self._logits, self._logits.stay_split
        votes = [[own, logits.may_stay_split(), self._reason[:200] if own == _EAGER else ""]]
        if group.size > 1:
            group.ledger.note(type(self._model).__name__, named_inputs(arguments.items(), True), thorough=True)
            votes = group.all_gather_json(votes[0], _VOTING)
        logits.stay_split = all(may_stay_split for _, may_stay_split, _ in votes)
        for rank, (choice, _, reason) in zip(group.global_ranks, votes, strict=True):
            if choice == _EAGER:
                self._reason = self._reason if own == _EAGER else f"on rank {rank}, {reason}"
                return _EAGER
        if logits.stay_split != expected:
            self._reason = "the ranks had yet to agree on whether to gather the logits"
            return _EAGER
        if any(choice != own for choice, _, _ in votes):
            self._drop()  # a recording is of no use without its peers
            self._reason = self._reason or _NOT_YET
            return _WATCH if self._step else _EAGER
        return own

    def _replay(self) -> Any:
        self._reason, self._watched, recording = "", None, self._entry.recording  # type: ignore[union-attr]
        recording.run()
        output = recording.finish()
        if self._group.ledger.on_device.count:  # while the GPU is busy
            self._group.settle(_VOTING)
        return output

    def _run_eagerly(self, choice: Any, arguments: dict[str, Any]) -> Any:
        watched, self._watched = self._watched, None
        if choice == _WATCH:
            output = self._watch()
        elif choice == _RECORD and watched:
            output = self._record(watched)
        else:
            output = self._logits.call_model(**arguments)
        if self._state:
            self._state.note_eager_step()
        return output

    def _watch(self) -> Any:
        self._patience.note_try()
        output, reason = first_steps.watch(self._step, self._model, code := Code())
        if reason:
            self._fail(reason, code)
        else:
            self._watched, self._reason = _Watched(self._key, self._step.inputs, code), self._reason or _NOT_YET
        return output

    def _record(self, watched: _Watched) -> Any:
        output, outcome = first_steps.record(self._step, watched.inputs, self._group)
        if isinstance(outcome, str):
            self._fail(outcome, watched.code)
        else:
            self._reason, self._entry = "", Entry(self._key, self._group.connection.count, watched.code, outcome)
            self._recordings.note_success(self._key)
        return output

    def _fail(self, reason: str, code: Code) -> None:
        self._reason = reason
        self._recordings.note_failure(self._key, reason, code)
