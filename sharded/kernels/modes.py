"""Keeps our own work from a user's dispatch mode, such as selective checkpointing or a counter of FLOPs.

Selective checkpointing numbers the ops of a forward pass. When it repeats the pass, it skips some of them, and hands
out their stored results. So a mode must see the same ops each time, and each must be one that it may skip. That rules
out three kinds of work:

- what is done only once, such as a rehearsal, or finishing a deferred add;
- collectives, which all ranks must run, and which fill their buffers in place;
- arithmetic that writes to its own intermediate results.

Never hide a draw of random numbers. If a mode skips the draws before it, it would draw other numbers the second time.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

from sharded import compat
from sharded.compat import dispatch_mode_count

Function = TypeVar("Function", bound=Callable[..., Any])


class RecordsCalls:
    """Lists the calls that code comes down to, as replay/recorder.py and comm/compiled.py do."""

    def record_call(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def refuse(self, what: str) -> None:
        raise NotImplementedError


class _Thread(threading.local):
    tracer: Any = None


_thread = _Thread()


@contextmanager
def traced_by(tracer: RecordsCalls) -> Iterator[None]:
    earlier, _thread.tracer = _thread.tracer, tracer
    try:
        yield
    finally:
        _thread.tracer = earlier


def compiler() -> Any:
    """The `Tracer` of comm/compiled.py, while a compiler runs our code on fake tensors."""
    return _thread.tracer if dispatch_mode_count() else None


def is_asked_by_dynamo() -> bool:
    """Whether a call comes from Dynamo's own look at a tensor, and not from a node."""
    return compat.is_dynamo_at_work() and not compiler()


def recorder() -> RecordsCalls | None:
    if not dispatch_mode_count():
        return None
    mode = compat.current_dispatch_mode()
    return mode if isinstance(mode, RecordsCalls) else _thread.tracer


def opaque(stand_in: Callable[..., Any]) -> Callable[[Function], Function]:
    """For a function that needs real values, and changes no argument. A graph calls it as one op without a gradient.

    `stand_in` takes the same arguments, and gives results of the right shapes and dtypes.
    """

    def decorate(function: Function) -> Function:
        @wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            if dispatch_mode_count() and _thread.tracer:
                return _thread.tracer.add_call(function, stand_in, args, kwargs)
            return function(*args, **kwargs)

        return cast(Function, run)

    return decorate


def one_call(function: Function) -> Function:
    """A recorder lists `function` itself, since its work is not all aten ops. It must not change its arguments."""

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if dispatch_mode_count() and (listing := recorder()):
            return listing.record_call(function, args, kwargs)
        return function(*args, **kwargs)

    return cast(Function, run)


def is_observed() -> bool:
    return dispatch_mode_count() > 0 and compat.has_users_dispatch_mode()


def unobserved(function: Function) -> Function:
    """`function`, run where no dispatch mode of a user's sees its ops."""

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not dispatch_mode_count():
            return function(*args, **kwargs)
        modes = []
        try:
            while compat.has_users_dispatch_mode():
                modes.append(compat.pop_dispatch_mode())
            return function(*args, **kwargs)
        finally:
            for mode in reversed(modes):
                compat.push_dispatch_mode(mode)

    return cast(Function, run)
