"""The collectives of a recorded step: which count as one call, and how they run natively."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from sharded.comm import Group, tracing
from sharded.comm.intent import Intent, TensorIntent, to_reduce
from sharded.comm.stand_ins import EXCHANGE, REDUCE, REDUCE_ADD_NORM
from sharded.comm.transports.shm import SharedMemoryTransport
from sharded.kernels import native


def is_recorded_in_parts(function: Callable[..., Any], group: Group, *args: Any, **kwargs: Any) -> bool:
    """Whether nothing travels, or the transport would run the sum and the norm apart anyway."""
    return group.size == 1 or (function is REDUCE_ADD_NORM and not args[2] and not _shared_memory(group, args[0]))


def written_arguments(function: Callable[..., Any], args: tuple) -> list[Tensor]:
    return [slot for slot in args[2] if slot is not None] if function is EXCHANGE else []


def _shared_memory(group: Group, tensor: Tensor) -> SharedMemoryTransport | None:
    host = group.connection.host
    return host if tensor.is_cpu and isinstance(host, SharedMemoryTransport) else None


class PreparedSum(NamedTuple):
    call: Any
    intent: TensorIntent
    terms: Tensor


def prepared_sum(function: Any, args: tuple, kwargs: dict[str, Any], results: list[Any]) -> PreparedSum | None:
    """For an all-reduce that takes one step in shared memory. Its peer may just as well run it unprepared."""
    if function not in (REDUCE, REDUCE_ADD_NORM) or any(each is None for each in results):
        return None
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    terms, op, dim = args[1], given["op"], given.get("dim", 0)
    transport = _shared_memory(args[0], terms)
    if not transport or given.get("spans") or terms.nbytes > native.cpu.BOX_BYTES // transport.size:
        return None
    if function is REDUCE and terms.dtype in native.KERNEL_DTYPES:
        intent = to_reduce(op, terms.shape, terms.dtype, dim, ())
        call = transport.prepare_all_reduce(intent, terms, *results)
    elif function is REDUCE_ADD_NORM and given["norm"].is_native(terms, given["residual"]):
        intent = to_reduce(op, terms.shape, terms.dtype, dim, (), len(given["norm"].shape), False)
        call = transport.prepare_reduce_add_norm(intent, terms, given["residual"], given["norm"], False, *results)
    else:
        return None
    return None if call is None else PreparedSum(call, intent, terms)


class RunWithSums:
    """Runs prepared calls, some of which are sums, under the guard of the group's connection."""

    def __init__(self, group: Group, calls: tuple, sums: list[PreparedSum]) -> None:
        self._group, self._calls, self._sums = group, calls, sums

    def __call__(self) -> None:
        connection: Any = self._group.connection
        connection.run(None, self._run, self._sums[0].intent)
        for each in self._sums if tracing.active.get() else ():
            self._group.record_sum(each.terms, None, each.intent.op, connection.host)

    def _run(self, intent: Intent) -> None:
        connection: Any = self._group.connection
        steps_of, rank = connection.host.shared_file.steps_of, self._group.rank
        before = steps_of(rank)
        try:
            connection.host.run_prepared(self._calls)
        finally:  # ranks must count alike, even if they stop halfway, or have prepared different calls
            connection.count += (steps_of(rank) - before) % (1 << 32) - 1
