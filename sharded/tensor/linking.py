"""Tells autograd of views that were made behind its back.

A view of a tensor that needs no gradient is made without autograd, which is several times quicker. It stays *loose*
until autograd must know of it, as when a value that needs a gradient is written into its base.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.kernels.modes import unobserved
from sharded.tensor.state import hand_origin_to, loose_views, origin_of, share_memory


@dataclass(frozen=True)
class OnePart:
    """Remakes one result of an op such as `unbind`."""

    all_parts: Callable[[Tensor], Sequence[Tensor]]
    at: int

    def __call__(self, base: Any, /) -> Tensor:
        return self.all_parts(base)[self.at]


@unobserved
def link(views: Sequence[Any]) -> None:
    """Makes these loose views, and each loose view between one and its base, torch's own."""
    unused: dict[tuple, dict[int, Tensor]] = {}  # so that one call of `unbind` serves all of its results

    def remade(base: Tensor, remake: Any) -> Any:
        if type(remake) is not OnePart:
            return remake(base)
        key = id(base), remake.all_parts, torch.is_grad_enabled()
        if remake.at not in unused.get(key, ()):
            unused[key] = dict(enumerate(remake.all_parts(base)))
        return unused[key].pop(remake.at)

    with compat.without_subclasses():
        for last in views:
            for view, base, remake, is_grad_enabled in reversed(_chain(last)):
                # One that has since become a leaf follows its base no longer.
                if view.requires_grad or Tensor.is_inference(view):
                    continue
                with torch.set_grad_enabled(is_grad_enabled):
                    twin = remade(base, remake)
                compat.swap_identities(view, twin)
                hand_origin_to(view, twin)


def _chain(view: Any) -> list[tuple]:
    """It ends at a base that has been resharded or swapped."""
    chain = []
    while (origin := origin_of(view)) and share_memory(view, origin[0]):
        chain.append((view, *origin))
        view = origin[0]
    return chain


def link_all_views(tensor: Any) -> None:
    if views := loose_views(tensor):
        link(views)
