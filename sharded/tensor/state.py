"""What a sharded tensor and its views must know about the buffer that they share."""

from __future__ import annotations

import weakref
from typing import Any, ClassVar

from torch import Tensor

from sharded.layout import Layout


class DeferredResidual:
    """The residual of a deferred `residual + pending`: this rank's part of it, and the layout that the sum will get."""

    def __init__(self, rows: Tensor, layout: Layout) -> None:
        self.rows, self.layout = rows, layout


def with_ref(refs: tuple[weakref.ref, ...], new: Any) -> tuple[weakref.ref, ...]:
    return (*(ref for ref in refs if ref() is not None), weakref.ref(new))


class AliasState:
    """Made on first need: most tensors are never viewed, lent or handed out."""

    read_only = ""  # why writes must raise
    viewed = False
    exposed = False  # users hold the buffer as a plain tensor, so writes to it go unseen
    borrowers: tuple[weakref.ref[DeferredResidual], ...] = ()

    # A viewed pending sum: its whole buffer, which is never written, and the tensors to repoint when it is reduced.
    partial: Tensor
    members: tuple[weakref.ref, ...] = ()

    # A write that needs gradients reaches all views, though torch's graph only knows the tensor that it named.
    history: Tensor | None = None
    any_history: ClassVar[bool] = False

    def lend(self, addend: DeferredResidual) -> None:
        self.borrowers = with_ref(self.borrowers, addend)

    def reclaim(self) -> None:
        """Gives deferred sums their own copy, before the buffer changes."""
        for ref in self.borrowers:
            if addend := ref():
                addend.rows = addend.rows.clone()
        self.borrowers = ()

    def expose(self) -> None:
        self.reclaim()
        self.exposed = True
