"""Linear and embedding layers whose weights are ShardedTensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from sharded import compat
from sharded.errors import ShapeError
from sharded.kernels.linear import linear
from sharded.layout import Layout
from sharded.nn.blocks import Block
from sharded.nn.pieced import PiecedTensor, buffer_of
from sharded.nn.pieces import Pieces
from sharded.nn.weights import Weights, device_facts
from sharded.tensor.agreement import checks_agreement
from sharded.tensor.autograd import forward_only
from sharded.tensor.form import pending_form
from sharded.tensor.sharded_tensor import ShardedTensor, local_as, wrap

Layer = TypeVar("Layer", bound="ParallelLayer")


class ParallelLayer(nn.Module):
    """Has the `state_dict` keys of the module that it was made from."""

    _replaces: ClassVar[type[nn.Module]]

    def __init__(self, module: Any, weights: Weights) -> None:
        super().__init__()
        self.training = module.training

    @classmethod
    def from_module(cls: type[Layer], module: nn.Module, process_group: ProcessGroup | None = None) -> Layer:
        """The parallel twin of `module`, with rank 0's weights. `module` is left as it is."""
        weights = Weights(process_group)
        weights.group.run_and_agree("from_module", lambda: (cls._check(module), device_facts(module, weights.group)))
        return cls(module, weights)

    @classmethod
    def _check(cls, module: nn.Module) -> None:
        """Raises ValueError unless this class computes what `module` does."""
        check_float(module)
        if not cls._is_stock(module):
            raise ValueError(
                f"{cls.__name__} replaces a stock nn.{cls._replaces.__name__}, not {type(module).__name__}"
            )
        cls._check_unmodified(module)

    @classmethod
    def _is_stock(cls, module: nn.Module) -> bool:
        return isinstance(module, cls._replaces) and type(module).forward is cls._replaces.forward

    @classmethod
    def _check_unmodified(cls, module: nn.Module) -> None:
        if compat.has_forward_hooks(module) or "forward" in vars(module):
            raise ValueError(f"this {type(module).__name__} has forward hooks, which {cls.__name__} would drop")
        extras = [name for name in module.state_dict() if name not in ("weight", "bias")]
        if extras:
            raise ValueError(f"this {type(module).__name__} also holds {extras}, which {cls.__name__} would drop")


def check_float(module: nn.Module) -> None:
    if "quantized" in type(module).__module__:
        raise ValueError("it is quantised; it must have plain float parameters")
    for name, parameter in module.named_parameters(recurse=False):
        is_float = (parameter.is_floating_point() or parameter.is_complex()) and parameter.itemsize > 1
        if type(parameter) is not nn.Parameter or not is_float:
            raise ValueError(f"its {name} is quantised, lazy or sharded already; it must be a plain float parameter")


def is_transposed(module: nn.Module) -> bool:
    """Whether this is transformers' Conv1D, a linear layer whose weight is [in, out]."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


class ParallelLinear(ParallelLayer):
    _replaces = nn.Linear
    _splits_input: ClassVar[bool]
    _block: Block | None = None
    weight: ShardedTensor
    bias: Any

    def __init__(self, module: Any, weights: Weights, pieces: Pieces | None = None) -> None:
        super().__init__(module, weights)
        transposed, dim = is_transposed(module), self._split_dim(module)
        self.out_features, self.in_features = module.weight.shape[:: -1 if transposed else 1]
        pieces = pieces or Pieces.even(weights.group, module.weight.shape[dim])
        self.weight = weights.split(module.weight, dim, pieces)
        bias = weights.whole(module.bias) if self._splits_input else weights.split(module.bias, 0, pieces)
        self.register_parameter("bias", bias)
        bias_part = _Part.of(pieces, (self.out_features,), None if self._splits_input else 0)
        self._share = _Share(pieces, _Part.of(pieces, self.weight.shape, dim), bias_part, self.in_features, transposed)

    @classmethod
    def _split_dim(cls, module: nn.Module) -> int:
        return int(cls._splits_input != is_transposed(module))

    @classmethod
    def _is_stock(cls, module: nn.Module) -> bool:
        return is_transposed(module) or super()._is_stock(module)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class ColumnParallelLinear(ParallelLinear):
    """Splits the output features. Gathers an input that is split, and gives a result that is split on its last dim."""

    _splits_input = False

    def forward(self, input: Tensor) -> Tensor:
        local = self._block is not None and self._block.local
        return _column_linear(input, *compat.weight_and_bias(self), self._share, local)


class RowParallelLinear(ParallelLinear):
    """Splits the input features, and gives a pending sum."""

    _splits_input = True

    def forward(self, input: Tensor) -> Tensor:
        local = self._block is not None and self._block.local
        return _row_linear(input, *compat.weight_and_bias(self), self._share, local)


@dataclass(frozen=True)
class _Part:
    """What this rank needs of a parameter, which may since have been resharded or replaced."""

    pieces: Pieces
    shape: tuple[int, ...]
    dim: int | None
    layout: Layout | None

    @staticmethod
    def of(pieces: Pieces, shape: tuple[int, ...], dim: int | None) -> _Part:
        if dim is None:
            return _Part(pieces, shape, dim, Layout(pieces.group.grid, shape))
        return _Part(pieces, tuple(shape), dim, pieces.layout(shape, dim) if pieces.is_split else None)

    def take(self, parameter: Any) -> Any:
        if parameter is None:
            return None
        kind = type(parameter)
        if kind is ShardedTensor and parameter._form.layout is self.layout:
            return parameter._local
        if kind is PiecedTensor and parameter._pieces is self.pieces and parameter._dim == self.dim:
            return parameter._local
        if parameter.shape != self.shape:
            raise ShapeError(f"linear: a parameter of shape {list(self.shape)} has become {list(parameter.shape)}")
        if self.dim is None:
            return local_as(parameter, self.layout, self.pieces.group, "linear")  # type: ignore[arg-type]
        return buffer_of(parameter, self.pieces, self.dim, "linear")


@dataclass(frozen=True)
class _Share:
    pieces: Pieces
    weight: _Part
    bias: _Part
    in_features: int
    transposed: bool

    def check(self, input: Tensor, weight: Tensor) -> None:
        if input.shape[-1:] != (self.in_features,):
            shapes = f"input is {list(input.shape)}, weight is {list(self.weight.shape)}"
            raise ShapeError(f"linear: in_features sizes differ: {shapes}")
        if input.dtype != weight.dtype and not torch.is_autocast_enabled(input.device.type):
            raise RuntimeError(f"linear: input is {input.dtype}, but weight is {weight.dtype}")


@checks_agreement("linear")
@forward_only
def _column_linear(input: Tensor, weight: Tensor, bias: Tensor | None, share: _Share, local: bool) -> Tensor:
    weight, group = share.weight.take(weight), share.pieces.group
    if not local or type(input) is not Tensor:
        share.check(input, weight)
        input = local_as(input, Layout(group.grid, input.shape), group, "linear")
    out = linear(input, weight.T if share.transposed else weight, share.bias.take(bias))
    return out if local else share.pieces.join(out, out.ndim - 1, "linear")


@forward_only
def _row_linear(input: Tensor, weight: Tensor, bias: Tensor | None, share: _Share, local: bool) -> Tensor:
    weight, bias, group = share.weight.take(weight), share.bias.take(bias), share.pieces.group
    if not local or type(input) is not Tensor:
        share.check(input, weight)
        input = share.pieces.take(input, input.ndim - 1, "linear")
    elif not weight.numel():
        input = input[..., :0]
    partial = linear(input, weight.T if share.transposed else weight, bias if group.rank == 0 else None)
    return wrap(partial.contiguous(), pending_form(group, partial.shape))


class VocabParallelEmbedding(ParallelLayer):
    """Splits the vocabulary, and gives a pending sum."""

    _replaces = nn.Embedding

    def __init__(self, module: nn.Embedding, weights: Weights) -> None:
        super().__init__(module, weights)
        self.num_embeddings, self.embedding_dim = module.num_embeddings, module.embedding_dim
        self.padding_idx = module.padding_idx
        self.weight = weights.split(module.weight, 0)

    @classmethod
    def _check(cls, module: nn.Module) -> None:
        super()._check(module)
        if module.max_norm is not None:
            raise ValueError("an embedding with max_norm rewrites its weight, and can't be split")

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input.full_tensor() if isinstance(input, ShardedTensor) else input, self.weight)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"
