"""Small JSON values exchanged between ranks, to check arguments and to set up shared memory."""

import json
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor

from sharded.layout import Span


class Gatherer(Protocol):
    size: int

    def all_gather(self, piece: Tensor, dim: int, spans: Sequence[Span]) -> Tensor: ...


def share(transport: Gatherer, value: Any) -> list[Any]:
    """Every rank's `value`, in rank order. Torch's object collectives would need NumPy, and unpickle."""
    text = json.dumps(value).encode()
    if transport.size == 1:
        return [json.loads(text)]
    one_each = tuple((rank, rank + 1) for rank in range(transport.size))
    lengths = transport.all_gather(torch.tensor([len(text)], device="cpu"), 0, one_each).tolist()
    spans = tuple((stop - length, stop) for length, stop in zip(lengths, accumulate(lengths), strict=True))
    texts = bytes(transport.all_gather(torch.frombuffer(bytearray(text), dtype=torch.uint8), 0, spans).tolist())
    return [json.loads(texts[start:stop]) for start, stop in spans]
