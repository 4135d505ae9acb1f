"""Steps into `GenerationMixin`, where every decoding loop gets its logits processors and its stopping criteria.

It patches the class, since a plain model may hold a split one, assist one, or have one as its assistant. Models that
have nothing to do with a split one run as before.
"""

import inspect
from collections.abc import Callable
from functools import cache, lru_cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from sharded import features
from sharded.comm import tracing
from sharded.features import Feature
from sharded.models import context
from sharded.models.decoding.choices import share_next_choice, stop_sharing_choices
from sharded.models.decoding.joint import generate_jointly, generation_of
from sharded.models.decoding.settings import agree_on_settings
from sharded.nn.weights import group_of_model


@cache
def _joint_lists() -> tuple[type, type]:
    import transformers

    class JointProcessors(transformers.LogitsProcessorList):
        def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
            stop_sharing_choices()
            if not all(_takes_only_ids_and_scores(type(each).__call__) for each in self):
                return _before_choosing(super().__call__(input_ids, scores, **kwargs))
            for processor in self:
                scores = processor(input_ids, scores)
            return _before_choosing(scores)

    class JointCriteria(transformers.StoppingCriteriaList):
        def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
            stop_sharing_choices()
            return _vote(super().__call__(input_ids, scores, **kwargs))

    return JointProcessors, JointCriteria


@lru_cache(maxsize=64)
def _takes_only_ids_and_scores(method: Callable[..., Any]) -> bool:
    """Transformers' list asks that anew at each token, which is slow beside a replayed step."""
    return len(inspect.signature(method).parameters) <= len(("self", "input_ids", "scores"))


def get_processors(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    processors = original(model, *args, **kwargs)
    # Assisted decoding doesn't call an empty list.
    return _joint_lists()[0](processors or [_Unchanged()]) if generation_of(model) else processors


def get_criteria(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    criteria = original(model, *args, **kwargs)
    return _joint_lists()[1](criteria) if generation_of(model) else criteria


def static_cache_shape(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Without a shape, the cache takes that of the first keys which it gets."""
    return None if group_of_model(model) else original(model, *args, **kwargs)


def generate(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not generation_of(model):
        group = group_of_model(model) or group_of_model(kwargs.get("assistant_model"))
        if not group and (outer := context.current().generation) and outer.assistant is model:
            group = outer.group
        if group:
            return generate_jointly(group, model, MethodType(original, model), *args, **kwargs)
    return original(model, *args, **kwargs)


def prepare_length(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """The settings are complete at this point, and nothing has been built from them."""
    config = original(model, *args, **kwargs)
    if generation := generation_of(model):
        if not config.disable_compile and (config.compile_config or "static" in str(config.cache_implementation)):
            features.require(Feature.COMPILED_DECODING)
        agree_on_settings(generation, config)
    return config


def _before_choosing(scores: Tensor) -> Tensor:
    if generation := context.current().generation:
        if generation.shares_scores:
            scores = generation.group.broadcast(scores, 0, "choosing a token")
        if not generation.has_equal_scores:
            share_next_choice(generation.group)
        generation.has_equal_scores = False
    return scores


def _vote(is_done: Tensor) -> Tensor:
    """A sequence is done if it is on any rank. The votes stay on the GPU."""
    if not (generation := context.current().generation):
        return is_done
    own = torch.ones_like(is_done, dtype=torch.bool) if generation.streamer_error else is_done.bool()
    with tracing.paused():
        return generation.group.stack(own, "deciding to stop").any(0)


class _Unchanged:
    leaves_scores_unchanged = True

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return scores
