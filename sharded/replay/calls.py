"""What a recording is made of. It describes tensors without holding them, so that their memory can be planned."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


class CannotReplay(Exception):
    """Its text completes the sentence "The step is not replayed, because ...", or that it has no CUDA graph."""


class Buffer:
    """The memory that a tensor shares with its views."""

    def __init__(self, nbytes: int, device: torch.device, storage: torch.UntypedStorage | None = None) -> None:
        self.nbytes, self.device = nbytes, device
        self.storage = storage  # if it was there before the step, as a weight or an input was
        self.is_literal = False  # it holds numbers that the step's code spells out


@dataclass(frozen=True, slots=True)
class View:
    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def on(self, storage: torch.UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=self.buffer.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


@dataclass(eq=False, slots=True)
class Call:
    """An aten op, one of our kernels or a collective, with a `View` in place of each tensor."""

    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    results: list[View | None]  # the tensors that it returns, but None for one that is an argument or is never read
    written: list[View]  # the arguments that it changes
    communicates: bool = False
    value: Any = None  # what it returned, if that is a tensor's value on the host

    @property
    def operands(self) -> list[View]:
        return found_in((self.args, self.kwargs), View)

    @property
    def outputs(self) -> list[View]:
        return [each for each in self.results if each] + self.written

    def with_views(self, change: Callable[[View], Any]) -> Call:
        args, kwargs, results, written = mapped((self.args, self.kwargs, self.results, self.written), View, change)
        return replace(self, args=args, kwargs=kwargs, results=results, written=written)


def mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """As torch's `tree_map_only`, which would take most of the time of a recording."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)([mapped(each, kind, change) for each in value])
    if isinstance(value, dict):
        return type(value)(**{key: mapped(each, kind, change) for key, each in value.items()})
    if hasattr(value, "_make"):  # a named tuple
        return value._make([mapped(each, kind, change) for each in value])
    return value


def found_in(value: Any, kind: type) -> list[Any]:
    if isinstance(value, kind):
        return [value]
    if isinstance(value, dict):
        value = tuple(value.values())
    return [leaf for each in value for leaf in found_in(each, kind)] if isinstance(value, tuple | list) else []
