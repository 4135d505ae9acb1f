"""A linear layer on a few tokens, as in decoding, where the time goes into reading the weight."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded.kernels import native
from sharded.kernels.native import address, checked_address, dense

# With more tokens the arithmetic counts too, and BLAS is better at that.
_MAX_TOKENS = 4
_MAX_INT8_TOKENS = 8  # BLAS needs an int8 weight converted first


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, for a 2-D weight."""
    out_features, in_features = weight.shape
    fits = 0 < x.numel() <= _MAX_TOKENS * in_features and x.shape[-1:] == (in_features,)
    fits = fits and (bias is None or bias.shape == (out_features,))
    if not (fits and native.accepts(x, weight, bias) and weight.is_contiguous()) or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    return _run_kernel(x, weight.data_ptr(), out_features, bias)


def linear_of_all(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    """The products with several weights, side by side. It is one product if they lie end to end in one buffer."""
    if (weight := _as_one(weights)) is not None:
        return linear(x, weight, bias)
    biases = [None] * len(weights) if bias is None else bias.split([len(each) for each in weights])
    return torch.cat([linear(x, *pair) for pair in zip(weights, biases, strict=True)], -1)


def _as_one(weights: Sequence[Tensor]) -> Tensor | None:
    first = weights[0]
    if len(weights) == 1:
        return first
    end, rows, dtype, columns = first.data_ptr(), 0, first.dtype, first.shape[1]
    for weight in weights:
        shape = weight.shape
        if weight.data_ptr() != end or weight.dtype is not dtype or shape[1] != columns or not weight.is_contiguous():
            return None
        end += weight.nbytes
        rows += shape[0]
    storage = first.untyped_storage()  # separate buffers may happen to be neighbours
    return first.as_strided((rows, columns), (columns, 1)) if end <= storage.data_ptr() + storage.nbytes() else None


def scaled_linear(x: Tensor, values: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for the weight `values * scale`, with int8 values and a float32 scale for each row, as in torchao."""
    out_features, in_features = values.shape
    fits = 0 < x.numel() <= _MAX_INT8_TOKENS * in_features and x.shape[-1:] == (in_features,) and out_features
    fits = fits and (bias is None or bias.shape == (out_features,)) and values.is_cpu and values.is_contiguous()
    if not (fits and native.accepts(x, bias)) or torch.is_autocast_enabled("cpu"):
        out = F.linear(x, values.to(x.dtype))
        out *= scale.flatten().to(out.dtype)
        return (out if bias is None else out.add_(bias)).to(x.dtype)
    weight = checked_address(values, out_features * in_features, torch.int8, native.CPU)
    return _run_kernel(x, weight, out_features, bias, checked_address(scale, out_features, torch.float32, native.CPU))


def _run_kernel(x: Tensor, weight: int, out_features: int, bias: Tensor | None, *scale: int) -> Tensor:
    """`weight` and `scale` are addresses. With a scale, the weight is int8."""
    *leading, in_features = x.shape
    x, out = dense(x), x.new_empty((*leading, out_features))
    if bias is not None:
        bias = dense(bias)
    tokens = x.numel() // in_features
    native.cpu.linear(
        native.DTYPE_CODES[x.dtype],
        tokens,
        in_features,
        out_features,
        x.data_ptr(),
        weight,
        address(bias),
        checked_address(out, tokens * out_features, x.dtype, native.CPU),
        torch.get_num_threads(),
        *scale,
    )
    return out
