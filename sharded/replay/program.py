"""Turns recorded calls into something that runs: a flat list on the CPU, and a CUDA graph of that list on a GPU."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.comm import Group
from sharded.comm.stand_ins import STAND_INS
from sharded.kernels import prepared
from sharded.replay import collectives, simplifying
from sharded.replay.calls import Call, View, found_in
from sharded.replay.collectives import PreparedSum
from sharded.replay.memory import Memory
from sharded.replay.native_calls import prepared_calls
from sharded.replay.torch_calls import Run, as_recorded, without_copy


@dataclass
class _Native:
    calls: list[Any]
    sum: PreparedSum | None = None

    def __call__(self) -> None:
        prepared.run(tuple(self.calls))


class ValueChanged(Exception):
    """The step would read another value on the host than it did when it was recorded."""


class Program:
    """Making one runs each call once, on this rank alone, with stand-ins for the collectives."""

    def __init__(self, calls: list[Call], outputs: list[View], group: Group, borrowed: Collection[int]) -> None:
        once, always = simplifying.apart_from_constants(calls)
        constants = [view for call in once for view in call.operands + call.outputs]
        with torch.inference_mode(False):
            memory = Memory(always, outputs + constants, borrowed)
            self.outputs, self.nbytes = [memory.tensor(each) for each in outputs], memory.nbytes
            bound_once, bound = ([each.with_views(memory.tensor) for each in part] for part in (once, always))
        self._alive = bound  # native calls have only addresses
        changing = {view.buffer for call in always for view in call.operands + call.outputs}
        self.devices = {buffer.device for buffer in changing - {each.buffer for each in constants if not each.shape}}
        self._group = group
        self._verdicts: dict[tuple, bool] = {}
        with torch.inference_mode(), compat.without_autocast():
            for call in bound_once:
                as_recorded(call)()
            runs = [self._quickest(*pair) for pair in zip(always, bound, strict=True)]
        self._runs = self._joined(runs)
        self._local_runs = [
            _stand_in(call) if call.communicates else run for run, call in zip(runs, bound, strict=True)
        ]

    def run(self) -> None:
        _run_all(self._runs)

    def rehearse(self) -> None:
        """Runs it on this rank alone, with stand-ins for the collectives."""
        _run_all(self._local_runs)

    def _quickest(self, recorded: Call, call: Call) -> Run:
        if call.value is not None:
            return partial(_expect, call)
        if call.communicates:
            _stand_in(call)()
            found = collectives.prepared_sum(call.function, call.args, call.kwargs, call.results)
            return _Native([found.call], found) if found and call.args[0] is self._group else as_recorded(call)
        plain = as_recorded(call)
        # Layers repeat, so one check serves for all calls that differ only in their addresses.
        outline = recorded.with_views(lambda view: (view.dtype, view.shape, view.strides))
        for way in _native, without_copy:
            key = way, call.function, repr((outline.args, outline.kwargs, outline.results))
            if self._verdicts.get(key, True) and (run := way(call)):
                if key not in self._verdicts:
                    self._verdicts[key] = _gives_the_same(run, plain, call)
                if self._verdicts[key]:
                    run()
                    return run
        plain()
        return plain

    def _joined(self, runs: list[Any]) -> list[Run]:
        joined: list[Run] = []
        for is_native, neighbours in groupby(runs, lambda each: isinstance(each, _Native)):
            alike = list(neighbours)
            if not is_native:
                joined += alike
                continue
            calls, sums = tuple(call for each in alike for call in each.calls), [each.sum for each in alike if each.sum]
            joined.append(collectives.RunWithSums(self._group, calls, sums) if sums else partial(prepared.run, calls))
        return joined


def _run_all(runs: list[Run]) -> None:
    with torch.inference_mode(), compat.without_autocast():  # autocast's own casts are among the calls
        for run in runs:
            run()


def _stand_in(call: Call) -> Run:
    return as_recorded(call, STAND_INS[call.function])


def _native(call: Call) -> Run | None:
    calls = prepared_calls(call)
    return _Native(calls) if calls else None


def _expect(call: Call) -> None:
    if call.function(*call.args, **call.kwargs) != call.value:
        raise ValueChanged


def _gives_the_same(run: Run, plain: Run, call: Call) -> bool:
    """It leaves the call's operands as they were."""
    outputs: list[Tensor] = found_in((call.results, call.written), Tensor)
    before = [each.clone() for each in outputs]

    def results_of(way: Callable[[], Any]) -> list[Tensor]:
        try:
            way()
            return [each.clone() for each in outputs]
        finally:
            for output, earlier in zip(outputs, before, strict=True):
                output.copy_(earlier)

    expected = results_of(plain)
    try:
        return are_close(results_of(run), expected)
    except (RuntimeError, TypeError):  # torch's variant with `out=` doesn't take all that the op does
        return False


def are_close(found: Sequence[Tensor], expected: Sequence[Tensor], rounding: float = 0.0) -> bool:
    """Whether they differ only by rounding: that of their dtype, or this coarser one."""
    for one, other in zip(found, expected, strict=True):
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        if torch.equal(one, other):
            continue
        if not (one.is_floating_point() or one.is_complex()):
            return False
        tolerance = max(rounding, torch.finfo(one.dtype).eps) ** 0.5
        one, other = (each.to(torch.promote_types(each.dtype, torch.float64)) for each in (one, other))
        is_ordinary = other.abs() < 1e30  # and neither masked nor NaN
        if not torch.isclose(one, other, tolerance, equal_nan=True)[~is_ordinary].all():
            return False
        if not (one - other)[is_ordinary].norm() <= tolerance * other[is_ordinary].norm():
            return False
    return True
