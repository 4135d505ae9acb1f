"""Turns `generate`, which calls a streamer, into a generator."""

import contextvars
import queue
import sys
import threading
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from sharded import dynamo, features
from sharded.features import Feature


def stream(model: Any, input_ids: Tensor, **generate_options: Any) -> Generator[Tensor, None, None]:
    """Runs `model.generate`, and yields each step's new tokens as soon as they are chosen. Every rank must call it.

    The model rests between two items, so the ranks may communicate there. Closing the generator ends the generation.

    Args:
        model: A transformers model that can generate, split or not.
        input_ids: The prompts, as `generate` takes them.
        **generate_options: Whatever else `generate` takes. Beam search has no final tokens to stream, and is refused.

    Yields:
        A CPU tensor with one token for each sequence, the same on every rank. A finished sequence gets padding.

    Example:
        >>> import transformers
        >>> config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2)
        >>> model = sharded.parallelize(transformers.GPT2LMHeadModel(config).eval())
        >>> [tokens.shape for tokens in sharded.stream(model, torch.tensor([[1, 2, 3]]), max_new_tokens=2)]
        [torch.Size([1]), torch.Size([1])]
    """
    if not callable(getattr(model, "generate", None)):
        raise ValueError(f"stream needs a model that has a generate method, which {type(model).__name__} lacks")
    handover = _Handover(generate_options.get("streamer"))
    criteria = [*(generate_options.get("stopping_criteria") or ()), handover.is_cancelled]
    options = generate_options | {"streamer": handover, "stopping_criteria": criteria}
    _start_compilers_here(options)
    return _tokens(handover, lambda: model.generate(input_ids, **options))


def _start_compilers_here(options: dict[str, Any]) -> None:
    """Torch 2.11 ties some of their state to the thread that first needs it, and fails once that thread has ended."""
    if torch.cuda.is_initialized():
        features.prepare(Feature.CUDA_GRAPHS)
    elif options.get("compile_config") and not features.prepare(Feature.COMPILING):
        dynamo.start_fake_tensors()


def _tokens(handover: "_Handover", generate: Callable[[], Any]) -> Generator[Tensor, None, None]:
    arguments = [handover.run, generate, _settings_of_this_thread()]
    thread = threading.Thread(target=contextvars.copy_context().run, args=arguments, name="generate", daemon=True)
    thread.start()
    try:
        while (tokens := handover.items.get()) is not None:
            yield tokens
            handover.turns.release()
    except GeneratorExit:
        pass
    finally:
        handover.closed = True
        handover.turns.release()
        if not sys.is_finalizing():  # the thread can't run any more then
            thread.join()
    if handover.error:
        raise handover.error


def _settings_of_this_thread() -> list[AbstractContextManager]:
    """Torch keeps these for each thread."""
    settings: list[AbstractContextManager] = [torch.inference_mode(torch.is_inference_mode_enabled())]
    for kind in "cpu", "cuda":
        if torch.is_autocast_enabled(kind):
            settings.append(torch.autocast(kind, torch.get_autocast_dtype(kind)))
    if torch.get_default_device().type != "cpu":
        settings.append(torch.get_default_device())
    if torch.cuda.is_initialized():
        settings += [torch.cuda.device(torch.cuda.current_device()), torch.cuda.stream(torch.cuda.current_stream())]
    return settings


class _Handover:
    """A streamer, in the thread that generates. That thread and the reader take turns: one group serves one thread."""

    def __init__(self, users_streamer: Any) -> None:
        self.items: queue.SimpleQueue[Tensor | None] = queue.SimpleQueue()  # None is the last
        self.turns = threading.Semaphore(0)
        self.closed = False
        self.error: BaseException | None = None
        self._users_streamer = users_streamer
        # Held back until the end, so that this rank still yields every item that the others yield.
        self._users_error: Exception | None = None
        self._next_is_prompt = True

    def run(self, generate: Callable[[], Any], settings: list[AbstractContextManager]) -> None:
        try:
            with ExitStack() as stack:
                for each in settings:
                    stack.enter_context(each)
                generate()
            self.error = self._users_error  # if the loop has not called `end`
        except BaseException as error:
            self.error = error
        self.items.put(None)

    def is_cancelled(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        return torch.full([len(input_ids)], self.closed or self._users_error is not None, device=input_ids.device)

    def put(self, tokens: Tensor) -> None:
        if self._users_streamer is not None and not self.closed and self._users_error is None:
            try:
                self._users_streamer.put(tokens)
            except Exception as error:
                self._users_error = error
        is_prompt, self._next_is_prompt = self._next_is_prompt, False
        if is_prompt:
            return
        for step in tokens.reshape(len(tokens), -1).unbind(1):  # assisted decoding gives several at once
            if not self.closed:
                self.items.put(step.clone())
                self.turns.acquire()

    def end(self) -> None:
        self._next_is_prompt = True  # Whisper generates once for each piece of a long recording
        if self._users_error is not None:
            raise self._users_error
        if self._users_streamer is not None:
            self._users_streamer.end()
