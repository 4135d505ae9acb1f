"""A linear layer on a few tokens, as in decoding, where the time goes into reading the weight."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded.kernels import native
from sharded.kernels.native import address, checked_address, dense

# With more tokens the arithmetic counts too, and BLAS is better at that.
_MAX_TOKENS = 4


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, for a 2-D weight."""
    out_features, in_features = weight.shape
    shape = list(x.shape)
    fits = 0 < x.numel() <= _MAX_TOKENS * in_features and shape[-1:] == [in_features]
    fits = fits and (bias is None or bias.shape == (out_features,))
    if not (fits and native.accepts(x, weight, bias) and weight.is_contiguous()) or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    shape[-1] = out_features
    x, out = dense(x), x.new_empty(shape)
    if bias is not None:
        bias = dense(bias)
    tokens = x.numel() // in_features
    native.cpu.linear(
        native.DTYPE_CODES[x.dtype],
        tokens,
        in_features,
        out_features,
        x.data_ptr(),
        weight.data_ptr(),
        address(bias),
        checked_address(out, tokens * out_features, x.dtype, native.CPU),
        torch.get_num_threads(),
    )
    return out
