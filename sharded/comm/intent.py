"""What a rank believes it is doing. Ranks compare intents, and errors quote them."""

import hashlib
import math
from array import array
from collections.abc import Sequence
from functools import lru_cache

import torch

from sharded.comm.transports.slots import resized
from sharded.kernels.native import DTYPE_CODES
from sharded.layout import Span


class Mismatch(Exception):
    """The ranks' digests differ. All ranks raise this in the same step, before any of them has a result."""


class Disagreement(Exception):
    """All ranks raise this in the same step, so they stay in step. Users get its `error`.

    With `strands_gpu`, they have begun different collectives on their GPUs, which will never end.
    """

    def __init__(self, error: Exception, strands_gpu: bool = False) -> None:
        self.error, self.strands_gpu = error, strands_gpu


class Intent:
    is_sum = False
    error: list | None = None  # for a rank that has raised: see `Report` in agreement/verdict.py

    def __init__(self, op: str, action: str) -> None:
        self.op, self.text = op, f"{op} ({action})"
        self.digest = int.from_bytes(hashlib.blake2b(self.text.encode(), digest_size=8).digest(), "little")


def partition(outer: int, length: int, inner: int, item_bytes: int, spans: Sequence[Span]) -> bytes:
    """As `to_partition` in csrc/cpu_module.cpp reads it. The split dim has `length` slices of `inner` items."""
    return array("q", [outer, length * inner, item_bytes, *(end * inner for span in spans for end in span)]).tobytes()


class TensorIntent(Intent):
    """A collective on a tensor of which rank r owns `spans[r]` of `dim`, or with no spans, all."""

    def __init__(
        self,
        op: str,
        kind: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        dim: int,
        spans: Sequence[Span],
        row_dims: int,
    ) -> None:
        dim = dim % len(shape) if spans else 0
        action = f"{kind} of {dtype} {list(shape)}"
        if spans:
            action += f", dim {dim} as " + ", ".join(f"{start}:{stop}" for start, stop in spans)
        super().__init__(op, action)
        self.is_sum = kind != "all_gather"
        self.dtype, self.dtype_code = dtype, DTYPE_CODES.get(dtype)
        self.shape, self.dim, self.spans = tuple(shape), dim, spans
        self.piece_shapes = [resized(shape, dim, stop - start) for start, stop in spans]
        self.count = math.prod(shape)
        self.piece_counts = [math.prod(each) for each in self.piece_shapes]
        # An item is an element, or a row of the last `row_dims`.
        items = shape[: len(shape) - row_dims] or (1,)
        row = shape[len(shape) - row_dims :]
        outer, inner = math.prod(items[:dim]), math.prod(items[dim + 1 :])
        self.item_bytes = dtype.itemsize * math.prod(row)
        self.partition = partition(outer, items[dim], inner, self.item_bytes, spans)


@lru_cache(maxsize=1024)
def to_reduce(
    op: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    dim: int,
    spans: Sequence[Span],
    row_dims: int = 0,
    gather: bool = False,
) -> TensorIntent:
    """With `row_dims`, a norm is fused in."""
    kind = "reduce_scatter" if spans else "all_reduce"
    if row_dims:
        kind += f" + norm over {list(shape[-row_dims:])}"
        if gather:
            kind += " + all_gather"
    return TensorIntent(op, kind, shape, dtype, dim, spans, row_dims)


@lru_cache(maxsize=1024)
def to_gather(op: str, piece: Sequence[int], dtype: torch.dtype, dim: int, spans: Sequence[Span]) -> TensorIntent:
    return TensorIntent(op, "all_gather", resized(piece, dim, max(stop for _, stop in spans)), dtype, dim, spans, 0)


def to_broadcast(op: str, shape: Sequence[int], dtype: torch.dtype, source: int) -> Intent:
    return Intent(op, f"broadcast from rank {source} of {dtype} {list(shape)}")


@lru_cache(maxsize=1024)
def to_exchange(op: str, kind: str, dtype: torch.dtype) -> Intent:
    return Intent(op, f"{kind} of {dtype}")


@lru_cache(maxsize=1024)
def to_gather_json(op: str) -> Intent:
    return Intent(op, "an exchange of arguments")


@lru_cache(maxsize=1024)
def to_meet_on_mesh(op: str) -> Intent:
    return Intent(op, "a collective along some axes of the mesh")


def to_raise(error: BaseException, is_repeated: bool = False) -> Intent:
    """If the error `is_repeated`, the other ranks raise its type too."""
    kind, text = type(error).__name__, str(error).encode(errors="replace").decode()
    intent = Intent(f"raised {kind}", text[:1000])
    intent.error = [kind, text, is_repeated]
    return intent
