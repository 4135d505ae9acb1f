"""Runs torch's own attention and encoder on split heads."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded.errors import ShapeError
from sharded.nn.forwards import Forward
from sharded.tensor.sharded_tensor import ShardedTensor


class AttendsByHead(Forward):
    """For an `nn.MultiheadAttention`. Torch's code folds the heads into the batch, which would move them."""

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        module = self.module
        if is_causal and attn_mask is None:
            raise RuntimeError("MultiheadAttention: is_causal is only a hint, and needs the attn_mask too")
        queries, keys, values = self._projected(query, key, value)
        mask = self._mask(attn_mask, key_padding_mask, queries, keys, query.ndim == 3)
        is_causal = is_causal and key_padding_mask is None and not need_weights
        for extra_key, extra_value in self._extra_tokens(queries):
            keys, values = torch.cat([keys, extra_key], 2), torch.cat([values, extra_value], 2)
            mask = None if mask is None else F.pad(mask, (0, 1))
        dropout, weights = module.dropout if module.training else 0.0, None
        if need_weights:
            scores = (queries * module.head_dim**-0.5) @ keys.transpose(2, 3)
            weights = F.dropout((scores if mask is None else scores + mask.to(scores.dtype)).softmax(-1), dropout)
            attended = weights @ values
            weights = _whole(weights.mean(1) if average_attn_weights else weights)
        else:
            mask = None if is_causal else mask
            attended = F.scaled_dot_product_attention(queries, keys, values, mask, dropout, is_causal)
        if query.ndim == 2:
            return module.out_proj(attended[0].transpose(0, 1).flatten(1)), None if weights is None else weights[0]
        if module.batch_first and not module.training:
            return module.out_proj(attended.transpose(1, 2).flatten(2)), weights
        # Tokens come first in torch's memory, and a later dropout draws its mask in that order.
        output = module.out_proj(attended.permute(2, 0, 1, 3).flatten(2))
        return output.transpose(0, 1) if module.batch_first else output, weights

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Each is [batch, heads, tokens, size]."""
        module = self.module
        if query.is_nested or key.is_nested or value.is_nested:
            raise TypeError("a split MultiheadAttention takes no nested tensors; pad them, and pass key_padding_mask")
        if query.ndim not in (2, 3) or key.ndim != query.ndim or key.shape[:-1] != value.shape[:-1]:
            shapes = ", ".join([str(list(each.shape)) for each in (query, key, value)])
            raise ShapeError(f"MultiheadAttention: query, key and value don't fit each other: {shapes}")
        inputs = [_whole(query)]
        inputs.append(inputs[0] if key is query else _whole(key))
        inputs.append(inputs[1] if value is key else _whole(value))
        if module.in_proj_weight is None:
            weights = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
        else:
            weights = module.in_proj_weight.chunk(3)
        biases = [None] * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
        projected = []
        for input, weight, bias in zip(inputs, weights, biases, strict=True):
            heads = F.linear(input, weight, bias).unflatten(-1, (module.num_heads, module.head_dim))
            if heads.ndim == 3:
                projected.append(heads.transpose(0, 1).unsqueeze(0))
            else:
                projected.append(heads.transpose(1, 2) if module.batch_first else heads.permute(1, 2, 0, 3))
        if projected[0].shape[0] != projected[1].shape[0]:
            raise ShapeError(f"MultiheadAttention: batch sizes differ: {list(query.shape)} and {list(key.shape)}")
        return projected

    def _mask(
        self, by_query: Tensor | None, padding: Tensor | None, queries: Tensor, keys: Tensor, is_batched: bool
    ) -> Tensor | None:
        """What to add to the scores."""
        (batch, heads, length, _), count = queries.shape, keys.shape[2]
        mask = None
        if by_query is not None:
            mask = _as_scores("attn_mask", by_query, queries.dtype, [(length, count), (batch * heads, length, count)])
            mask = mask.unflatten(0, (batch, heads)) if mask.ndim == 3 else mask
        if padding is not None:
            padding = _as_scores(
                "key_padding_mask", padding, queries.dtype, [(batch, count) if is_batched else (count,)]
            )
            mask = padding.reshape(batch, 1, 1, count) + (0 if mask is None else mask)
        return mask

    def _extra_tokens(self, queries: Tensor) -> list[tuple[Tensor, Tensor]]:
        module, (batch, heads, _, size) = self.module, queries.shape
        extra = []
        if module.bias_k is not None:
            key, value = module.bias_k.view(1, heads, 1, size), module.bias_v.view(1, heads, 1, size)
            extra.append((key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)))
        if module.add_zero_attn:
            zeros = torch.zeros(batch, heads, 1, size, dtype=queries.dtype, device=queries.device)
            extra.append((zeros, zeros))
        return extra


def _as_scores(name: str, mask: Tensor, dtype: torch.dtype, shapes: list[tuple[int, ...]]) -> Tensor:
    if tuple(mask.shape) not in shapes:
        raise ShapeError(f"MultiheadAttention: {name} is {list(mask.shape)}, but must be one of {shapes}")
    if mask.dtype is torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)
    if not mask.is_floating_point():
        raise TypeError(f"MultiheadAttention: {name} must hold bools or floats, not {mask.dtype}")
    return mask


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor


class DropsPadding(Forward):
    """For an `nn.TransformerEncoder`. Where torch would drop the padding with nested tensors, it gives zeros there."""

    def __call__(
        self, src: Tensor, mask: Tensor | None = None, src_key_padding_mask: Any = None, is_causal: bool | None = None
    ) -> Tensor:
        if mask is not None or src_key_padding_mask is None or not self._would_nest(src):
            return self.original(src, mask, src_key_padding_mask, is_causal)
        module, is_token = self.module, src_key_padding_mask.logical_not()
        is_padding = torch.arange(src.shape[1], device=src.device) >= is_token.sum(1, keepdim=True)
        if module.mask_check and not is_padding.equal(~is_token):
            return self.original(src, mask, src_key_padding_mask, is_causal)
        for layer in module.layers:
            src = layer(src, src_mask=None, is_causal=False, src_key_padding_mask=is_padding)
        src = src.masked_fill(is_padding.unsqueeze(-1), 0)
        return src if module.norm is None else module.norm(src)

    def _would_nest(self, src: Tensor) -> bool:
        first = self.module.layers[0]
        if first.training or src.ndim != 3 or torch.is_autocast_enabled():
            return False
        if not torch.backends.mha.get_fastpath_enabled() or (self.module.mask_check and torch.compiler.is_compiling()):
            return False
        return not (torch.is_grad_enabled() and any(each.requires_grad for each in (src, *first.parameters())))
