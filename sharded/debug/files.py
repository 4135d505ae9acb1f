"""Dump files as SGLang's dumper names and fills them."""

import hashlib
import os
import re
import uuid
import warnings
import zipfile
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import torch

_TAG_START = re.compile(r"___(?=[A-Za-z][A-Za-z0-9]*(?:_[A-Za-z0-9]+)*=)")
_LONGEST_NAME = 190  # leaves room for the other tags in a file name of 255 bytes


class DumpFile(NamedTuple):
    """What a file's name says."""

    path: Path
    step: int
    rank: int
    dump_index: int
    name: str
    tags: dict[str, str]  # the others, such as layer_id


def file_name(step: int, rank: int, dump_index: int, name: str) -> str:
    safe = quote(name, safe="[]", errors="backslashreplace")  # leaves no separator of paths or of tags
    if len(safe) > _LONGEST_NAME:
        suffix = "~" + hashlib.sha256(safe.encode()).hexdigest()[:16]
        safe = safe[: _LONGEST_NAME - len(suffix)] + suffix
    return f"step={step}___rank={rank}___dump_index={dump_index}___name={safe}.pt"


def parse_name(path: Path) -> DumpFile:
    """A name without tags, such as hidden.pt, is the tensor's name. Numbers that are left out are 0."""
    parts = _TAG_START.split(path.stem) if "name=" in path.stem else [f"name={path.stem}"]
    tags = {}
    for part in parts:
        tag, _, value = part.partition("=")
        tags[tag] = value
    step = tags.pop("step", "")
    if not step:
        step = tags.pop("forward_pass_id", "0")  # as older dumpers call it
    numbers = step, tags.pop("rank", "0"), tags.pop("dump_index", "0")
    if not all(number.isdecimal() for number in numbers) or not tags.get("name"):
        raise ValueError("its name is not like step=0___rank=0___dump_index=1___name=hidden.pt")
    step_number, rank, dump_index = map(int, numbers)
    return DumpFile(path, step_number, rank, dump_index, unquote(tags.pop("name")), tags)


def save(path: Path, value: torch.Tensor, meta: dict[str, Any]) -> None:
    """Writes a dump file, which appears whole or not at all."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            torch.save({"value": value, "meta": meta}, file)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def load(path: Path) -> tuple[Any, dict[str, Any]]:
    """Returns a file's value and meta. It maps tensors where the file allows that, and runs no code from it."""
    if not path.is_file():
        raise ValueError("it is not a regular file")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about pickle protocols, before a foreign file fails anyway
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except PermissionError:
        raise ValueError("there is no permission to read it") from None
    except Exception as error:  # a damaged pickle can raise anything
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(f"it is unsafe to load, as it needs {refused[1]}") from None
        cause = f"it is truncated, or torch.save didn't write it ({type(error).__name__})"
        if "not in the zipfile format" in str(error):
            cause += f", or it has the old format, which torch {torch.__version__} can't load safely; save it again"
        raise ValueError(cause) from None
    if isinstance(content, torch.Tensor):
        content = {"value": content}
    if isinstance(content, dict) and "value" in content:
        meta = content.get("meta")
        if not meta:
            return content["value"], {}
        if isinstance(meta, dict):
            return content["value"], meta
    raise ValueError("it holds neither a tensor nor a dict with 'value' and 'meta'")


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The values of any kind of tensor, as an ordinary one."""
    if tensor.is_meta:
        raise ValueError("a meta tensor has no values")
    tensor = tensor.detach()
    if tensor.is_nested:
        return tensor.to_padded_tensor(0)
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
