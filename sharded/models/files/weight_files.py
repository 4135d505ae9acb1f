"""Reads and writes safetensors files in pieces.

The safetensors package keeps every page that it has read mapped, and writes only tensors that are all in memory.
"""

import json
import math
import mmap
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from sharded.models.files.lazy import Box, LazyTensor, lazy, lazy_view

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I16": torch.int16,
    "U16": torch.uint16,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I32": torch.int32,
    "U32": torch.uint32,
    "F32": torch.float32,
    "C64": torch.complex64,
    "F64": torch.float64,
    "I64": torch.int64,
    "U64": torch.uint64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_ALIGNMENT = 16


def read_file(file: str) -> dict[str, LazyTensor]:
    from safetensors import SafetensorError, safe_open

    version = _version(os.stat(file))
    try:
        with safe_open(file, "pt") as checked:
            names = checked.keys()
    except SafetensorError as error:
        raise OSError(f"{file} is damaged: {error}") from None
    with _reopened(file, version) as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        data_start = stream.tell()
    tensors = {}
    for name in names:
        entry = header[name]
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{name} is quantised to {entry['dtype']} in {file}, and can't be split")
        shape, dtype, start = entry["shape"], _DTYPES[entry["dtype"]], data_start + entry["data_offsets"][0]
        tensors[name] = lazy(shape, dtype, partial(_read_box, file, version, start, shape, dtype))
    return tensors


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def _reopened(file: str, version: tuple[int, ...]) -> Iterator[BinaryIO]:
    """Keeping to the first file would not do, since the checkpoint's other files may be the new ones."""
    with open(file, "rb") as stream:
        if _version(os.fstat(stream.fileno())) != version:
            raise OSError(f"{file} changed while it was being loaded")
        yield stream


def _read_box(
    file: str, version: tuple[int, ...], start: int, shape: list[int], dtype: torch.dtype, box: Box
) -> Tensor:
    """A view of a mapping of its own, so that the pages leave this process with the view."""
    skipped = start % mmap.ALLOCATIONGRANULARITY
    with _reopened(file, version) as stream:
        length = skipped + math.prod(shape) * dtype.itemsize
        pages = mmap.mmap(stream.fileno(), length, access=mmap.ACCESS_COPY, offset=start - skipped)
    return torch.frombuffer(pages, dtype=dtype, offset=skipped).view(shape)[box]


def write_file(tensors: dict[str, Tensor], file: Path, metadata: dict[str, str] | None) -> None:
    """The file appears once it is complete, and whoever has an older one mapped keeps that."""
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))  # so that each tensor is aligned
    entries: dict[str, dict] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in names:
        tensor, start = tensors[name], end
        end += tensor.nbytes
        entries[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)

    draft = file.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("wb") as stream:
            stream.write(len(header).to_bytes(8, "little") + header)
            for name in names:
                tensor = tensors.pop(name)  # along with whatever it has had to compute whole
                for _, values in (tensor if isinstance(tensor, LazyTensor) else lazy_view(tensor)).pieces():
                    stream.write(as_bytes(values))
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def spilled(tensors: Iterable[LazyTensor], folder: Path) -> dict[Tensor, Tensor]:
    """A real tensor for each, mapped from a file in `folder` that goes when they do."""
    with tempfile.TemporaryFile(dir=folder) as stream:
        starts = {}
        for tensor in tensors:
            starts[tensor] = stream.tell()
            for _, values in tensor.pieces():
                stream.write(as_bytes(values))
            stream.write(bytes(_ALIGNMENT - stream.tell() % _ALIGNMENT))
        stream.flush()
        pages = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
    return {
        each: torch.frombuffer(pages, dtype=each.dtype, count=each.numel(), offset=start).view(each.shape)
        if each.numel()
        else each.read()
        for each, start in starts.items()
    }


def as_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data
