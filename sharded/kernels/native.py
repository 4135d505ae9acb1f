"""Loads the optional CPU and CUDA extensions, and knows why one is missing."""

import importlib
import os
from collections.abc import Callable
from typing import Any

import torch

from sharded.compat import dispatch_mode_count
from sharded.kernels.modes import compiler, one_call

# The numbering of DType in csrc/rows.h.
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64)
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
KERNEL_DTYPES = frozenset(DTYPES[:3])
CPU = torch.device("cpu")


def setting(name: str, choices: tuple[str, ...]) -> str:
    """An environment variable's value. The first choice is its default."""
    value = os.environ.get(name, "").strip().lower() or choices[0]
    if value not in choices:
        raise ValueError(f"{name} is {os.environ[name]!r}, but must be unset or one of: {', '.join(choices)}")
    return value


def _load(name: str, needs: str) -> tuple[Any, str]:
    if os.environ.get("SHARDED_KERNELS", "").strip() == "0":  # comm/settings.py reports a bad value
        return None, "SHARDED_KERNELS=0 is set"
    try:
        return importlib.import_module(f"sharded.kernels._{name}"), ""
    except ModuleNotFoundError:
        return (
            None,
            f"the {name.upper()} extension was not built; install {needs} and reinstall with SHARDED_BUILD={name}",
        )
    except ImportError as error:
        return None, f"the {name.upper()} extension doesn't load: {error}"


cpu, why_missing = _load("cpu", "a C++17 compiler")
cuda, why_cuda_missing = _load("cuda", "nvcc")


def accepts(first: torch.Tensor, *others: torch.Tensor | None) -> bool:
    """Whether the CPU kernels can compute on these tensors together."""
    dtype = first.dtype
    for other in others:
        if other is not None and not (other.dtype is dtype and other.is_cpu):
            return False
    return cpu is not None and first.is_cpu and dtype in KERNEL_DTYPES and not compiler()


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, lying in memory just as they read."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor.contiguous()


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def checked_address(buffer: torch.Tensor, count: int, dtype: torch.dtype, device: torch.device) -> int:
    """Of a buffer in which a kernel expects `count` such elements. The extensions trust every address they get."""
    is_there = buffer.is_cpu if device is CPU else buffer.device == device  # asking for the device is slow
    if buffer.dtype is not dtype or buffer.numel() != count or not is_there or not buffer.is_contiguous():
        found = f"{buffer.dtype} {list(buffer.shape)} with strides {list(buffer.stride())} on {buffer.device}"
        raise RuntimeError(f"a kernel needs {count} contiguous elements of {dtype} on {device}, but got {found}")
    return buffer.data_ptr()


def prepared_norm(
    centered: bool, hidden: int, eps: float, dtype: torch.dtype, traced: Callable[..., Any]
) -> Callable[..., torch.Tensor]:
    """The CPU's norm kernel as `run(x, weight, bias)`, for a caller that has checked shapes, dtypes and devices.

    A compiler gets `traced` instead.
    """
    code, add_norm, empty_like, thread_count = DTYPE_CODES[dtype], cpu.add_norm, torch.empty_like, torch.get_num_threads

    @one_call
    def run(x: torch.Tensor, weight: torch.Tensor | None = None, bias: torch.Tensor | None = None) -> torch.Tensor:
        if dispatch_mode_count() and compiler():
            return traced(x, weight, bias)
        # As `dense` and `address`, whose calls would cost as much as a small norm. These dtypes have no conjugates.
        x = (x.resolve_neg() if x.is_neg() else x).contiguous()
        weight_address = bias_address = 0
        if weight is not None:
            weight = (weight.resolve_neg() if weight.is_neg() else weight).contiguous()
            weight_address = weight.data_ptr()
        if bias is not None:
            bias = (bias.resolve_neg() if bias.is_neg() else bias).contiguous()
            bias_address = bias.data_ptr()
        out, count = empty_like(x), x.numel()
        norm = centered, hidden, eps, weight_address, bias_address, 0.0
        target = checked_address(out, count, dtype, CPU)
        add_norm(code, norm, count // hidden, x.data_ptr(), 0, 0, target, thread_count())
        return out

    return run


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Flat uint8; a view, if the tensor is dense."""
    # A dim of size 1 may have any stride, which a view as another dtype refuses.
    return dense(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8)
