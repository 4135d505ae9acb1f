"""Linear and embedding layers whose weights are ShardedTensors."""

from __future__ import annotations

from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from sharded import compat
from sharded.autograd import forward_only
from sharded.errors import ShapeError
from sharded.form import contiguous_form, pending_form
from sharded.kernels.linear import linear
from sharded.layout import Layout, Split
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

    def __init__(self, module: nn.Linear, weights: Weights, unit: int = 1, local: bool = False) -> None:
        """Features are split at multiples of `unit`. With `local`, the split side of the layer is a plain tensor.

        That saves dispatching every op between a column layer and its row layer, and is right only if none of those
        ops mixes units.
        """
        super().__init__(module, weights)
        self.in_features, self.out_features = module.in_features, module.out_features
        self._unit, self._local = unit, local

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class ColumnParallelLinear(_ParallelLinear):
    """Splits the output features. Gathers an input that is split, and gives a result that is split on its last dim."""

    def __init__(self, module: nn.Linear, weights: Weights, unit: int = 1, local: bool = False) -> None:
        super().__init__(module, weights, unit, local)
        self.weight = weights.split(module.weight, 0, unit)
        self.register_parameter("bias", weights.split(module.bias, 0, unit))

    def forward(self, input: Tensor) -> Tensor:
        return _column_linear(input, self.weight, self.bias, self._unit, self._local)


class RowParallelLinear(_ParallelLinear):
    """Splits the input features, and gives a pending sum."""

    def __init__(self, module: nn.Linear, weights: Weights, unit: int = 1, local: bool = False) -> None:
        super().__init__(module, weights, unit, local)
        self.weight = weights.split(module.weight, 1, unit)
        self.register_parameter("bias", weights.whole(module.bias))

    def forward(self, input: Tensor) -> Tensor:
        return _row_linear(input, self.weight, self.bias, self._local)


def _moved(input: Tensor, weight: ShardedTensor, split: Split | None) -> Tensor:
    """This rank's part of `input`, with its features split as given."""
    group = weight._form.group
    if input.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"linear: in_features sizes differ: input is {list(input.shape)}, weight is {weight._form.layout}"
        )
    if input.dtype != weight.dtype and not torch.is_autocast_enabled(input.device.type):
        raise RuntimeError(f"linear: input is {input.dtype}, but weight is {weight.dtype}")
    return local_as(input, Layout(group.mesh, input.shape).with_split(input.ndim - 1, split), group, "linear")


@forward_only
def _column_linear(input: Tensor, weight: ShardedTensor, bias: ShardedTensor | None, unit: int, local: bool) -> Tensor:
    if not local or type(input) is not Tensor:
        input = _moved(input, weight, None)
    out = linear(input, weight._local, None if bias is None else bias._local)
    if local:
        # Model code can't reshape into zero heads, so a rank without any gets a blank one. The row layer drops it.
        return out if weight._local.numel() else out.new_zeros((*out.shape[:-1], unit))
    group, rows = weight._form.group, weight._form.layout
    layout = Layout(group.mesh, (*out.shape[:-1], rows.shape[0])).with_split(out.ndim - 1, rows.splits[0])
    return wrap(out.contiguous(), contiguous_form(group, layout))


@forward_only
def _row_linear(input: Tensor, weight: ShardedTensor, bias: Tensor | None, local: bool) -> Tensor:
    group = weight._form.group
    if not local:
        input = _moved(input, weight, weight._form.layout.splits[1])
    elif not weight._local.numel():
        input = input[..., :0]
    partial = linear(input, weight._local, bias if group.rank == 0 else None)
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
