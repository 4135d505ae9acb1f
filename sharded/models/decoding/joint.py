"""One call of `generate`, which all ranks of a group make together."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sharded.comm import Group, joint_call
from sharded.comm.agreement.fingerprints import checksum
from sharded.comm.intent import to_raise
from sharded.errors import CollectiveError
from sharded.models import context
from sharded.models.decoding.choices import stop_sharing_choices
from sharded.models.inputs import check_inputs, named_inputs
from sharded.models.randomness import first_ranks_random_numbers
from sharded.models.trust import is_transformers_model
from sharded.nn.whole_tensors import WholeTensors


@dataclass
class JointGeneration:
    model: Any
    group: Group
    assistant: Any
    shares_scores: bool = False  # whether the loop decides more from the scores than one token for each row
    has_equal_scores: bool = False  # whether all ranks have the same bits for the next greedy choice
    streamer_error: Exception | None = None


def generation_of(model: Any) -> JointGeneration | None:
    """A plain model that a user's callback runs on one rank has none, even in the middle of another's."""
    generation = context.current().generation
    return generation if generation and generation.model is model else None


def generate_jointly(group: Group, model: Any, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if group.size == 1:
        with first_ranks_random_numbers(group, model):
            return generate(*args, **kwargs)
    generation = JointGeneration(model, group, kwargs.get("assistant_model"))
    is_transformers = is_transformers_model(model)
    if is_transformers and kwargs.get("streamer") is not None:
        kwargs["streamer"] = _StopsOnError(kwargs["streamer"], generation)
    try:
        with context.changed(generation=generation), joint_call(group, "generate"):
            prompt = _tensors_among(model, generate, args, kwargs)
            group.ledger.note("generate", WholeTensors(model).by_name(), thorough=True)
            check_inputs(group, "generate", prompt, waits=True)
            with first_ranks_random_numbers(group, model):
                result = generate(*args, **kwargs)
            stop_sharing_choices()
            _agree_on_outcome(generation, getattr(result, "sequences", result) if is_transformers else None)
            return result
    finally:
        stop_sharing_choices()


def _tensors_among(model: Any, generate: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = []
    with suppress(ValueError):  # it has no signature
        parameters = inspect.signature(generate).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    given = {names[index] if index < len(names) else "inputs": each for index, each in enumerate(args)} | kwargs
    if given.get("inputs") is not None:
        given[getattr(model, "main_input_name", "inputs")] = given.pop("inputs")
    settings = getattr(model, "generation_config", None)  # a setting, such as `eos_token_id`, may be a tensor too
    return named_inputs((name, each) for name, each in given.items() if not hasattr(settings, name))


def _agree_on_outcome(generation: JointGeneration, tokens: Any) -> None:
    """Comparing the tokens covers a last step that no call of the model follows, in a loop that we don't know."""
    group, error = generation.group, generation.streamer_error
    are_tokens = isinstance(tokens, Tensor) and not tokens.is_floating_point() and not tokens.is_meta
    own = [error and to_raise(error).text, checksum(tokens) if are_tokens else None]
    group.settle("the result of generate", waits=True)
    outcomes = group.all_gather_json(own, "the result of generate")
    if error:
        raise error
    for rank, (raised, _) in zip(group.global_ranks, outcomes, strict=True):
        if raised:
            raise CollectiveError(f"generate: the streamer of rank {rank} {raised}")
    if any(each != outcomes[0] for each in outcomes):
        raise CollectiveError("generate: the ranks chose different tokens; its decoding loop must broadcast rank 0's")


class _StopsOnError:
    """Holds a streamer's error back until all ranks have stopped, as when a client hangs up. The group stays usable."""

    def __init__(self, streamer: Any, generation: JointGeneration) -> None:
        self._streamer, self._generation = streamer, generation

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_streamer"), name)

    def put(self, *args: Any, **kwargs: Any) -> None:
        self._call("put", *args, **kwargs)

    def end(self, *args: Any, **kwargs: Any) -> None:
        self._call("end", *args, **kwargs)

    def _call(self, method: str, *args: Any, **kwargs: Any) -> None:
        if self._generation.streamer_error:
            return
        try:
            getattr(self._streamer, method)(*args, **kwargs)
        except Exception as error:
            self._generation.streamer_error = error
