"""Runs a step on this rank alone, and lists the aten ops, kernels and collectives that it comes down to.

No collective really runs, so a rank may give up at any point. The values are wrong from the first collective on, which
does no harm to a step whose calls don't depend on them. No other step is replayed.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from sharded import compat
from sharded.comm.stand_ins import STAND_INS
from sharded.kernels.modes import RecordsCalls
from sharded.replay import collectives
from sharded.replay.calls import Buffer, Call, CannotReplay, View, found_in, mapped

aten = torch.ops.aten

_MASKS = (torch.bool, torch.uint8)
# These read a tensor's memory without an aten op.
_READERS = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


class Recorder(RecordsCalls, TorchDispatchMode):
    """`own` are the tensors that the step may write. Whatever else it writes is put back afterwards."""

    def __init__(self, own: list[Tensor]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._buffers: weakref.WeakKeyDictionary[torch.UntypedStorage, Buffer] = weakref.WeakKeyDictionary()
        self._own = {self.view_of(each).buffer for each in own}
        self._overwritten: list[tuple[Tensor, Tensor]] = []  # each with a copy of its earlier values

    @classmethod
    def is_infra_mode(cls) -> bool:
        """So that it also sees what `unobserved` hides from a user's mode."""
        return True

    @contextmanager
    def recording(self) -> Iterator[None]:
        keeps_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # a weight's cached cast would outlive a change of the weight
        try:
            with _SeesReads(self), self:
                yield
        finally:
            torch.set_autocast_cache_enabled(keeps_casts)
            has_changed = not all(torch.equal(*pair) for pair in self._overwritten)
            for tensor, earlier in reversed(self._overwritten):
                tensor.copy_(earlier)
        if has_changed:
            raise CannotReplay("a step changes a tensor outside its cache")

    def view_of(self, tensor: Tensor) -> View:
        if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg() or _is_wrapper(type(tensor)):
            raise CannotReplay("a step uses a tensor whose memory doesn't hold its values as they read")
        storage = tensor.untyped_storage()
        if (buffer := self._buffers.get(storage)) is None:
            buffer = self._buffers[storage] = Buffer(storage.nbytes(), tensor.device, storage)
        buffer.nbytes = max(buffer.nbytes, storage.nbytes())  # `out=` may have resized it
        return View(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(_is_wrapper, types)):
            return NotImplemented  # so that it comes down to ops on plain tensors
        if _has_shape_from_values(func, args, kwargs):
            raise CannotReplay(f"the shape that {func} gives depends on a tensor's values")
        if decomposition := compat.decomposition(func):  # in inference mode, torch hasn't applied it yet
            with self:
                return decomposition(*args, **kwargs)
        with compat.without_torch_functions():
            if func.is_view or torch.Tag.inplace_view in func.tags:
                result = func(*args, **kwargs)
                if func is aten.lift_fresh.default:
                    self.view_of(result).buffer.is_literal = True
                return result
            written = found_in(compat.written_arguments(func, args, kwargs), Tensor)
            self._before_writing(written)
            result = func(*args, **kwargs)
            is_view = isinstance(result, Tensor) and not written and result.untyped_storage() in self._buffers
            if not is_view:  # some ops give one without saying so
                self.add(func, args, kwargs, result, written)
            return result

    def record_call(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        stand_in = STAND_INS.get(function)
        if stand_in and collectives.is_recorded_in_parts(function, *args, **kwargs):
            return function(*args, **kwargs)
        with compat.without_dispatch_modes(), compat.without_torch_functions():
            result = (stand_in or function)(*args, **kwargs)
            written = collectives.written_arguments(function, args)
            if stand_in or result is not None or written:  # else a kernel has declined its operands
                self.add(function, args, kwargs, result, written).communicates = stand_in is not None
            return result

    def refuse(self, what: str) -> None:
        raise CannotReplay(f"a step sends a message through the host: {what}")

    def add(self, function: Callable[..., Any], args: tuple, kwargs: dict, result: Any, written: list[Tensor]) -> Call:
        args, kwargs, views = mapped((args, kwargs, written), Tensor, self.view_of)
        results = [self._new_view(each) for each in found_in(result, Tensor)]
        self.calls.append(call := Call(function, args, kwargs, results, views, value=None if results else result))
        return call

    def _new_view(self, tensor: Tensor) -> View | None:
        storage = tensor.untyped_storage()
        if storage in self._buffers:
            return None
        self._buffers[storage] = Buffer(storage.nbytes(), tensor.device)
        return self.view_of(tensor)

    def _before_writing(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            buffer = self.view_of(tensor).buffer
            if buffer.storage is not None and buffer not in self._own:
                self._overwritten.append((tensor, tensor.clone()))


class _SeesReads(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func in _READERS or (func in _FROM_LISTS and _has_list_of_tensors(args)):
            raise CannotReplay(f"a step reads a tensor on the host, with {func.__name__}")
        result = func(*args, **kwargs or {})
        if func is Tensor.tolist:
            self._recorder.add(func, args, {}, result, [])
        return result


def _is_wrapper(kind: type) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def _has_list_of_tensors(args: tuple) -> bool:
    return any(isinstance(each, tuple | list) and found_in(each, Tensor) for each in args)


def _has_shape_from_values(func: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    if func is aten.index.Tensor:
        return any(each is not None and each.dtype in _MASKS for each in args[1])
    if func is aten.tensor_split.tensor_indices_or_sections:
        return True
    is_tagged = torch.Tag.dynamic_output_shape in func.tags and func is not aten.one_hot.default  # which reads first
    return is_tagged and kwargs.get("output_size") is None
