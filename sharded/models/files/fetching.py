"""Lets rank 0 work alone for as long as it needs, while the other ranks send it the pieces of tensors it asks for."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from sharded.comm import Group, joint_call
from sharded.models.files.lazy import Box, box_shape
from sharded.tensor.state import form_of

Fetch = Callable[[int, Box], Tensor]  # gives a box of the tensor with that index, on the CPU

_WAIT, _DONE = "wait", "done"
_HEARTBEAT_SECONDS = 0.5


def run_on_first_rank(group: Group, op: str, tensors: Sequence[Any], work: Callable[[Fetch], None]) -> None:
    """Every rank calls this, and every rank raises what `work` raises."""
    with joint_call(group, op):
        error = _Requests(group, op, tensors).run(work) if group.rank == 0 else _serve(group, op, tensors)

    def report() -> None:
        if error is not None:
            raise error

    group.run_on_all(op, report)


def _serve(group: Group, op: str, tensors: Sequence[Any]) -> Any:
    while (request := group.all_gather_json(None, op)[0]) != _DONE:
        if request != _WAIT:
            index, spans = request
            if group.global_ranks[0] in form_of(tensors[index]).group.global_ranks:  # or it is another replica's
                tensors[index][tuple(slice(*span) for span in spans)].gather(dst=0)


class _Requests:
    """Rank 0's side."""

    def __init__(self, group: Group, op: str, tensors: Sequence[Any]) -> None:
        self._group, self._op, self._tensors = group, op, tensors
        self._turn = threading.Lock()  # one thread may use the group at a time
        self._failure: BaseException | None = None  # of a request, which leaves the ranks out of step

    def run(self, work: Callable[[Fetch], None]) -> Exception | None:
        """Returns the error of `work`, so that the group stays usable and the others can be told of it."""
        error = None
        try:
            with self._heartbeat():
                work(self._fetch)
        except Exception as caught:
            error = caught
        with self._request(_DONE):
            return error

    @contextmanager
    def _request(self, request: Any) -> Iterator[None]:
        with self._turn:
            if self._failure:
                raise self._failure
            try:
                self._group.all_gather_json(request, self._op)
                yield
            except BaseException as error:
                self._failure = error
                raise

    def _fetch(self, index: int, box: Box) -> Tensor:
        tensor = self._tensors[index]
        out = torch.empty(box_shape(box), dtype=tensor.dtype, device="cpu")
        with self._request([index, [[span.start, span.stop] for span in box]]):
            return tensor[box].gather(dst=0, out=out)

    @contextmanager
    def _heartbeat(self) -> Iterator[None]:
        """Keeps the others' waits short, so that a slow disk or an upload doesn't run into the group's timeout."""
        done = threading.Event()

        def beat() -> None:
            with suppress(BaseException):  # the next request raises it again
                while not done.wait(_HEARTBEAT_SECONDS):
                    with self._request(_WAIT):
                        pass

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
