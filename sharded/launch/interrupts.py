"""Keeps Ctrl-C from cutting a message to or from a rank short."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def put_off(hurry: Callable[[], None]) -> Iterator[None]:
    """The first Ctrl-C only calls `hurry`, and is raised once the block has ended. A second one is raised at once."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[BaseException] = []

    def catch(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)  # the program's own may not raise at all
        except BaseException as error:
            if caught:
                raise
            caught.append(error)
            hurry()

    signal.signal(signal.SIGINT, catch)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is catch:  # the handler may have installed another
            signal.signal(signal.SIGINT, handler)
        if caught:
            raise caught.pop()
