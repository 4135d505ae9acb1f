"""Tells autograd of views that were made behind its back.

A view of a tensor that needs no gradient is made without autograd, which is several times quicker. It stays *loose*
until autograd must know of it, as when a value that needs a gradient is written into its base.
"""

from typing import Any

import torch

from sharded import compat
from sharded.kernels.modes import unobserved
from sharded.tensor.state import forget_origin, loose_views, origin_of, share_memory


@unobserved
def link(view: Any) -> None:
    """Makes a loose view, and each loose view between it and its base, one of torch's own."""
    chain = []
    while origin := origin_of(view):
        chain.append((view, *origin))
        view = origin[0]
    with compat.without_subclasses():
        for view, base, remake, is_grad_enabled in reversed(chain):
            # One that has since become a leaf, or whose base has been resharded, follows its base no longer.
            if view.requires_grad or torch.Tensor.is_inference(view) or not share_memory(view, base):
                continue
            with torch.set_grad_enabled(is_grad_enabled):
                compat.swap_identities(view, remake(base))
            forget_origin(view)


def link_all_views(tensor: Any) -> None:
    for view in loose_views(tensor):
        link(view)
