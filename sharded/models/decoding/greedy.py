"""Spares greedy decoding the gathering of the logits. Each rank sends only its best token and that one's score."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import form_of, local_of

_ends: ContextVar[tuple[nn.Module | None, nn.Module | None]] = ContextVar("model_and_head", default=(None, None))


@contextmanager
def leaving_logits_split(model: nn.Module, head: nn.Module) -> Iterator[None]:
    token = _ends.set((model, head))
    try:
        yield
    finally:
        _ends.reset(token)


def spared_logits(module: nn.Module, output: Any) -> Tensor | None:
    """The logits in a module's output, if they are to stay split."""
    if torch.compiler.is_compiling():
        return None
    model, head = _ends.get()
    return output if module is head else getattr(output, "logits", None) if module is model else None


def only_the_best(logits: ShardedTensor) -> Tensor:
    """Whole logits with the same `argmax`. All but each rank's largest are -inf."""
    form, last = form_of(logits), logits.ndim - 1
    group, layout = form.group, form.layout
    is_by_token = list(layout.split_dims) == [last] and not layout.pending and layout.grid == group.grid
    spans = layout.splits[last].spans if is_by_token else ()  # type: ignore[union-attr]
    if not spans or any(start == stop for start, stop in spans):
        return logits.full_tensor()
    local = local_of(logits)
    best, index = local.max(-1, keepdim=True)
    pairs = torch.stack([best.double(), (index + spans[group.rank][0]).double()])
    scores, tokens = group.all_gather(pairs, last + 1, tuple((rank, rank + 1) for rank in range(group.size)), "argmax")
    return local.new_full(logits.shape, -torch.inf).scatter_(-1, tokens.long(), scores.to(local.dtype))
