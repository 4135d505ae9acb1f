"""Linear and embedding layers whose weights are ShardedTensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from sharded import compat
from sharded.autograd import forward_only
from sharded.comm import Group
from sharded.errors import ShapeError
from sharded.form import contiguous_form, pending_form
from sharded.kernels.linear import linear
from sharded.layout import Layout
from sharded.nn.weights import Weights
from sharded.tensor import ShardedTensor, local_as, wrap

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
        weights.group.together("from_module", lambda: (cls._check(module), {}))
        return cls(module, weights)

    @classmethod
    def _check(cls, module: nn.Module) -> None:
        """Raises ValueError unless this class computes what `module` does."""
        if not isinstance(module, cls._replaces) or type(module).forward is not cls._replaces.forward:
            raise ValueError(
                f"{cls.__name__} replaces a stock nn.{cls._replaces.__name__}, not {type(module).__name__}"
            )
        cls._check_unmodified(module)

    @classmethod
    def _check_unmodified(cls, module: nn.Module) -> None:
        if compat.has_forward_hooks(module) or "forward" in vars(module):
            raise ValueError(f"this {type(module).__name__} has forward hooks, which {cls.__name__} would drop")
        extras = [name for name in module.state_dict() if name not in ("weight", "bias")]
        if extras:
            raise ValueError(f"this {type(module).__name__} also holds {extras}, which {cls.__name__} would drop")
        for name, parameter in module.named_parameters():
            if type(parameter) is not nn.Parameter or not (parameter.is_floating_point() or parameter.is_complex()):
                raise ValueError(f"its {name} is quantised or sharded already; it must be a plain float parameter")


class _ParallelLinear(ParallelLayer):
    _replaces = nn.Linear
    weight: ShardedTensor
    bias: Any

    def __init__(self, module: nn.Linear, weights: Weights) -> None:
        super().__init__(module, weights)
        self.in_features, self.out_features = module.in_features, module.out_features

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class ColumnParallelLinear(_ParallelLinear):
    """Splits the output features. Gathers an input that is split, and gives a result that is split on its last dim."""

    def __init__(self, module: nn.Linear, weights: Weights, unit: int = 1, local: bool = False) -> None:
        super().__init__(module, weights)
        self.weight = weights.split(module.weight, 0, unit)
        self.register_parameter("bias", weights.split(module.bias, 0, unit))
        self._split = _Split.of(self.weight, unit, local)

    def forward(self, input: Tensor) -> Tensor:
        return _column_linear(input, self.weight, self.bias, self._split)


class RowParallelLinear(_ParallelLinear):
    """Splits the input features, and gives a pending sum."""

    def __init__(self, module: nn.Linear, weights: Weights, unit: int = 1, local: bool = False) -> None:
        super().__init__(module, weights)
        self.weight = weights.split(module.weight, 1, unit)
        self.register_parameter("bias", weights.whole(module.bias))
        self._split = _Split.of(self.weight, unit, local)

    def forward(self, input: Tensor) -> Tensor:
        return _row_linear(input, self.weight, self.bias, self._split)


@dataclass(frozen=True)
class _Split:
    """How a linear layer was split. Its parameters may since have been resharded or replaced."""

    group: Group
    weight: Layout
    bias: Layout
    unit: int  # features are split at multiples of this
    # Whether the split side of the layer is a plain tensor. That saves dispatching every op between a column layer and
    # its row layer, and is right only if none of those ops mixes units.
    local: bool

    @staticmethod
    def of(weight: ShardedTensor, unit: int, local: bool) -> _Split:
        layout = weight._form.layout
        return _Split(weight._form.group, layout, Layout(layout.mesh, layout.shape[:1], layout.splits[:1]), unit, local)

    def part(self, parameter: Any, layout: Layout) -> Any:
        if parameter is None:
            return None
        if type(parameter) is ShardedTensor and parameter._form.layout is layout:
            return parameter._local
        if parameter.shape != layout.shape:
            raise ShapeError(f"linear: a parameter of shape {list(layout.shape)} has become {list(parameter.shape)}")
        return local_as(parameter, layout, self.group, "linear")

    def features(self, input: Tensor, dtype: torch.dtype) -> Tensor:
        """This rank's part of `input`, with its features split as the weight's columns are."""
        if input.shape[-1:] != self.weight.shape[1:]:
            raise ShapeError(f"linear: in_features sizes differ: input is {list(input.shape)}, weight is {self.weight}")
        if input.dtype != dtype and not torch.is_autocast_enabled(input.device.type):
            raise RuntimeError(f"linear: input is {input.dtype}, but weight is {dtype}")
        layout = Layout(self.group.mesh, input.shape).with_split(input.ndim - 1, self.weight.splits[1])
        return local_as(input, layout, self.group, "linear")


@forward_only
def _column_linear(input: Tensor, weight: Tensor, bias: Tensor | None, split: _Split) -> Tensor:
    if not split.local or type(input) is not Tensor:
        input = split.features(input, weight.dtype)
    out = linear(input, split.part(weight, split.weight), split.part(bias, split.bias))
    if split.local:
        # Model code can't reshape into zero heads, so a rank without any gets a blank one. The row layer drops it.
        return out if out.shape[-1] else out.new_zeros((*out.shape[:-1], split.unit))
    layout = Layout(split.group.mesh, (*out.shape[:-1], *split.bias.shape)).with_split(out.ndim - 1, *split.bias.splits)
    return wrap(out.contiguous(), contiguous_form(split.group, layout))


@forward_only
def _row_linear(input: Tensor, weight: Tensor, bias: Tensor | None, split: _Split) -> Tensor:
    weight, bias = split.part(weight, split.weight), split.part(bias, split.bias)
    if not split.local or type(input) is not Tensor:
        input = split.features(input, weight.dtype)
    elif not weight.numel():
        input = input[..., :0]
    partial = linear(input, weight, bias if split.group.rank == 0 else None)
    return wrap(partial.contiguous(), pending_form(split.group, partial.shape))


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
