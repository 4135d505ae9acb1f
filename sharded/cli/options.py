"""Reads values as people type them, and adds the options that several commands share."""

import argparse
import math
import os
import re
import reprlib
from collections.abc import Callable
from decimal import Decimal

DTYPES = {
    "float32": "float32",
    "fp32": "float32",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
    "float16": "float16",
    "fp16": "float16",
}
_WHOLE = r"\d{1,20}|[1-9]\d{0,2}(?:[,_]\d{3}){1,6}"
_PREFIXES = "kmgt"


def _refusal(wanted: str, text: str) -> argparse.ArgumentTypeError:
    return argparse.ArgumentTypeError(f"must be {wanted}, not {reprlib.repr(text)}")


def whole_number(least: int, most: float, wanted: str) -> Callable[[str], int]:
    def read(text: str) -> int:
        digits = re.fullmatch(rf"[+-]?(?:{_WHOLE})", text.strip())
        if not digits or not least <= (number := int(digits[0].replace(",", ""))) <= most:
            raise _refusal(wanted, text)
        return number

    return read


count = whole_number(1, 10**12, "a whole number from 1 to its limit")


def number(is_valid: Callable[[float], bool], wanted: str) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            value = float(re.sub(r",(?=\d\d?$)", ".", text.strip()))  # a decimal comma
        except ValueError:
            raise _refusal(wanted, text) from None
        if not (math.isfinite(value) and is_valid(value)):
            raise _refusal(wanted, text)
        return value

    return read


def tokens(text: str) -> int:
    """In a context's length, k means 1,024."""
    found = re.fullmatch(rf"({_WHOLE})\s*([km]?)", text.strip().lower())
    if not found:
        raise _refusal("a number of tokens, such as 8192 or 8k", text)
    return int(found[1].replace(",", "")) * 1024 ** (" km".index(found[2] or " "))


def memory(text: str) -> int:
    """GB is 1000**3 bytes. GiB is 1024**3, and so is a bare G, as in Docker and Slurm."""
    pattern = rf"({_WHOLE})(\.\d{{1,9}}|,\d\d?)?\s*(?:([{_PREFIXES}])(i?b?)|(b|bytes))?"
    found = re.fullmatch(pattern, text.strip().lower())
    if not found:
        raise _refusal("a size such as 24GB or 24GiB", text)
    whole, fraction, prefix, rest, in_bytes = found.groups()
    size = Decimal(whole.replace(",", "") + (fraction or "").replace(",", "."))
    if prefix:
        size *= (1000 if rest == "b" else 1024) ** (1 + _PREFIXES.index(prefix))
    elif not in_bytes and size < 1 << 20:  # it may mean gigabytes, or nvidia-smi's MiB
        raise _refusal("a size with its unit, such as 24GB or 24GiB", text)
    if size < 1:
        raise _refusal("more than 0 bytes", text)
    return int(size)


def name_or_folder(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the name is empty")
    return os.path.expanduser(text)


def _dtype(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    if name != "auto" and name not in DTYPES:
        raise _refusal(f"one of auto, {', '.join(DTYPES)}", text)
    return DTYPES.get(name, name)


def add_loading_arguments(parser: argparse.ArgumentParser, dtype: str) -> None:
    add = parser.add_argument
    add("--dtype", type=_dtype, default=dtype, help="float32, bfloat16, float16, or auto for the model's (%(default)s)")
    add("--revision", type=lambda text: text.strip() or None, help="the model's branch, tag or commit on the hub")
    add("--trust-remote-code", action="store_true", help="run the Python code that comes with the model")
